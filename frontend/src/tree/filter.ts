import type { TensorRow } from "../api/types";

export interface Filtered {
  rows: readonly TensorRow[];
  problem: string | null;
}

/** Keeps the rows whose name or op type matches, in any case. After `op:`, only the op type counts. */
export function filterRows(rows: readonly TensorRow[], text: string, asRegex: boolean): Filtered {
  const onlyOp = /^\s*op:/i.test(text);
  const wanted = (onlyOp ? text.slice(text.indexOf(":") + 1) : text).trim();
  if (!wanted) return { rows, problem: null };
  try {
    const pattern = new RegExp(asRegex ? wanted : wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i");
    return { rows: rows.filter((row) => pattern.test(row.op) || (!onlyOp && pattern.test(row.name))), problem: null };
  } catch (error) {
    return { rows, problem: `Not a regular expression: ${(error as Error).message.split(": ").at(-1)}` };
  }
}
