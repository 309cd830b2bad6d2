import type { TensorRow } from "../api/types";

const KINDS = {
  Activations: ["input", "activation", "attention"],
  Attention: ["attention"],
  Weights: ["weight"],
  Gradients: ["gradient", "weight_gradient"],
  Arrays: ["array", "watch"],
  Frame: ["frame"],
  Pinned: [],
} satisfies Record<string, TensorRow["kind"][]>;

export type Source = keyof typeof KINDS;

/** The sources that have something to show, each with its tensors in execution order. Pinned is always there. */
export function sourcesOf(rows: readonly TensorRow[], pinned: readonly string[]): Map<Source, string[]> {
  const known = new Set(rows.map((row) => row.name));
  // A layer is listed before it runs. Once others have run, one without a dtype is unused, or gives only named parts.
  const kindsRun = new Set(rows.filter((row) => row.dtype).map((row) => row.kind));
  const shown = rows.filter((row) => row.dtype || !kindsRun.has(row.kind));
  const sources = new Map<Source, string[]>();
  for (const [source, kinds] of Object.entries(KINDS) as [Source, string[]][]) {
    const names = shown.filter((row) => kinds.includes(row.kind)).map((row) => row.name);
    if (names.length) sources.set(source, names);
  }
  return sources.set(
    "Pinned",
    pinned.filter((name) => known.has(name)),
  );
}
