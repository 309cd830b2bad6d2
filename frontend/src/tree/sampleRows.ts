import type { TensorRow } from "../api/types";

/** For tests. */
export function tensorRow(name: string, fields: Partial<TensorRow> = {}): TensorRow {
  return {
    name,
    kind: "op",
    op: "",
    dtype: "float32",
    shape: null,
    inputs: [],
    device: "",
    layout: "unknown",
    same_as: "",
    ...fields,
  };
}
