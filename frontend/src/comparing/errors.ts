import type { ComparedRow, Comparison } from "../api/types";
import { brief } from "../text/numbers";

export const PHASE_TITLES: Record<ComparedRow["phase"], string> = {
  initial: "Starting weights",
  input: "Input",
  forward: "Forward",
  backward: "Backward",
  optimizer: "Update",
};

/** A row, and a place among the steps. */
export interface Choice {
  row: number;
  step: number;
}

/** The chart and the list show the same comparison, and share one choice. */
export interface Choosing {
  comparison: Comparison;
  first: Choice | null;
  chosen: Choice;
  onChoose: (choice: Choice) => void;
}

/** Errors are drawn by their power of ten, from this one up to 0. */
export const LEAST_POWER = -8;

/** An error that could not be measured counts as the largest. */
export function powerOf(error: number | null): number {
  return error === null ? 0 : Math.max(LEAST_POWER, Math.min(0, Math.log10(error)));
}

export function errorText(error: number | null): string {
  return error === null ? "differs" : brief(error, 2);
}

export function rowText({ name, phase, part }: ComparedRow): string {
  return `${name}, ${PHASE_TITLES[phase].toLowerCase()}${part ? `, pass ${part}` : ""}`;
}

export function choiceOf(rows: readonly ComparedRow[], id: number | null): Choice | null {
  const row = rows.findIndex(({ cells }) => cells.some((cell) => cell?.id === id));
  return row < 0 ? null : { row, step: rows[row]?.cells.findIndex((cell) => cell?.id === id) ?? 0 };
}

/** Keeps the step if the row has a value in it. A starting weight, for one, has a value only in the first. */
export function nearestChoice(rows: readonly ComparedRow[], row: number, step: number): Choice {
  const cells = rows[row]?.cells ?? [];
  return { row, step: cells[step] ? step : Math.max(0, cells.findIndex(Boolean)) };
}

/** The runs of rows that have the same phase and pass. */
export function bandsOf(rows: readonly ComparedRow[]): { title: string; start: number; end: number }[] {
  const bands: ReturnType<typeof bandsOf> = [];
  rows.forEach((row, at) => {
    const [last, before] = [bands.at(-1), rows[at - 1]];
    if (last && before?.phase === row.phase && before.part === row.part) last.end = at + 1;
    else bands.push({ title: PHASE_TITLES[row.phase], start: at, end: at + 1 });
  });
  return bands;
}
