import type { TensorRow } from "../api/types";
import type { Slot } from "./cards";

const KINDS = {
  Activations: ["input", "activation", "attention"],
  Attention: ["attention"],
  Weights: ["weight"],
  Gradients: ["gradient", "weight_gradient"],
  Arrays: ["array", "watch"],
  Frame: ["frame"],
  Pinned: [],
} satisfies Record<string, TensorRow["kind"][]>;

const OF_A_BATCH: readonly TensorRow["kind"][] = ["input", "activation", "attention", "gradient"];

export type Source = keyof typeof KINDS;

/**
 * The sources that have something to show, each with its tensors in execution order. Pinned is always there.
 * A container that only hands on the output of a layer inside it is left out.
 */
export function sourcesOf(rows: readonly TensorRow[], pinned: readonly string[]): Map<Source, string[]> {
  const known = new Set(rows.map((row) => row.name));
  // A layer is listed before it runs. Once others have run, one without a dtype is unused, or gives only named parts.
  const kindsRun = new Set(rows.filter((row) => row.dtype).map((row) => row.kind));
  const shown = rows.filter((row) => (row.dtype || !kindsRun.has(row.kind)) && !known.has(row.same_as));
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

/** Whether any of these tensors is computed from a batch, and so has examples and an input. */
export function isOfBatch(rows: readonly TensorRow[], names: readonly string[]): boolean {
  const shown = new Set(names);
  return rows.some((row) => shown.has(row.name) && OF_A_BATCH.includes(row.kind));
}

/** The inputs that have run. Each model call's first comes ahead of masks and the like. */
export function inputsOf(rows: readonly TensorRow[]): string[] {
  const forward = rows.filter((row) => row.dtype && (row.kind === "input" || row.kind === "activation"));
  const inputs = forward.flatMap(({ name, kind }, at) =>
    kind === "input" ? [{ name, follows: forward[at - 1]?.kind === "input" }] : [],
  );
  return inputs.sort((one, other) => Number(one.follows) - Number(other.follows)).map(({ name }) => name);
}

/** Gives each activation the gradient that goes beneath it, unless that has a card of its own. */
export function withGradients(rows: ReadonlyMap<string, TensorRow>, names: readonly string[]): Slot[] {
  const shown = new Set(names);
  // A program that has no loss runs no backward pass, so the cards would stay empty.
  const trains = [...rows.values()].some((row) => row.kind === "loss" && row.dtype);
  return names.map((name) => {
    const gradient = rows.get(`${name}.grad`);
    const isPair = trains && gradient?.kind === "gradient" && gradient.dtype && !shown.has(gradient.name);
    return isPair ? { name, beneath: gradient.name } : { name };
  });
}

/** For each tensor, the containers that only hand it on. */
export function containersOf(rows: readonly TensorRow[]): Map<string, string[]> {
  const [innermost, containers] = [new Map<string, string>(), new Map<string, string[]>()];
  for (const { name, same_as } of rows.filter((row) => row.same_as)) {
    const source = innermost.get(same_as) ?? same_as;
    innermost.set(name, source);
    containers.set(source, [...(containers.get(source) ?? []), name]);
  }
  return containers;
}
