import type { Summary } from "../api/types";
import { brief, briefAmong, count } from "./numbers";

export function shapeText(shape: readonly number[], separator = ", "): string {
  return `[${shape.map((size) => (size < 0 ? "?" : size)).join(separator)}]`;
}

export function sizeOf(shape: readonly number[]): number {
  return shape.reduce((product, size) => product * size, 1);
}

export function shortDtype(dtype: string): string {
  return dtype.replace(/^(b?f)loat|^(i)nt|^(u)int|^(c)omplex/, "$1$2$3$4");
}

export function deviation(summary: Summary): number | null {
  return summary.variance === null ? null : Math.sqrt(summary.variance);
}

export function spreadText(summary: Summary): string {
  if (summary.min === null) return summary.size ? "no finite values" : "no elements";
  const { min, max, mean } = summary;
  const text = briefAmong([min, max]);
  return `min ${text(min)} · max ${text(max)} · mean ${text(mean)} · std ${brief(deviation(summary))}`;
}

export function countsText(summary: Summary): string {
  const counts = {
    NaN: summary.nan,
    "-Inf": summary.neg_inf,
    negative: summary.negative,
    zero: summary.zero,
    positive: summary.positive,
    "+Inf": summary.pos_inf,
  };
  const present = Object.entries(counts).filter(([, number]) => number);
  return present.map(([kind, number]) => `${count(number)} ${kind}`).join(", ") || "no elements";
}
