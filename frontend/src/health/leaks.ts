import type { LeakMap } from "../api/types";
import { brief } from "../text/numbers";

export interface LeakCell {
  row: number;
  column: number;
  kind: "same" | "allowed" | "leak";
  change: number;
  text: string;
}

function partText(side: "input" | "output", unit: LeakMap["unit"], edges: readonly number[], at: number): string {
  const [first, end] = [edges[at], edges[at + 1]];
  if (first === undefined || end === undefined) return "the pooled output";
  return end - first > 1 ? `${side} ${unit}s ${first} to ${end - 1}` : `${side} ${unit} ${first}`;
}

export function cellsOf({ unit, inputs, outputs, changes, forbidden }: LeakMap): LeakCell[] {
  return changes.flatMap((values, row) =>
    values.map((change, column) => {
      const kind = change === 0 ? "same" : forbidden[row]?.[column] ? "leak" : "allowed";
      const [input, output] = [partText("input", unit, inputs, column), partText("output", unit, outputs, row)];
      const effect = change ? `changes ${output} by ${brief(change * 100, 2)}%` : `does not change ${output}`;
      return { row, column, kind, change, text: `Replacing ${input} ${effect}` };
    }),
  );
}

/** The map in words, for those who cannot see it. */
export function leakText(map: LeakMap): string {
  const leaks = cellsOf(map).filter((cell) => cell.kind === "leak");
  const [worst] = leaks.toSorted((a, b) => b.change - a.change);
  const share = `${leaks.length} of the ${map.forbidden.flat().filter(Boolean).length} forbidden pairs`;
  return `Of inputs and outputs, ${share} depend on each other.${worst ? ` The largest: ${worst.text}.` : ""}`;
}
