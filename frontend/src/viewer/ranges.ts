import { clamp } from "../text/numbers";

/** The elements of an axis from `start` up to `stop`. */
export interface Range {
  start: number;
  stop: number;
}

export const lengthOf = ({ start, stop }: Range) => stop - start;

/** As many of `length` elements as the axis has, starting as near to `start` as they can. */
export function rangeFrom(start: number, length: number, size: number): Range {
  const kept = clamp(Math.round(length), 1, Math.max(1, size));
  const first = clamp(Math.round(start), 0, size - kept);
  return { start: first, stop: first + kept };
}

/** The whole axis for null. A range that was chosen on a longer axis is moved inside this one. */
export function fitRange(range: Range | null, size: number): Range {
  return rangeFrom(range?.start ?? 0, range ? lengthOf(range) : size, size);
}

/** Scales the range by `factor`, to no fewer than `least` elements. The point at share `anchor` stays put. */
export function zoomRange(range: Range, factor: number, anchor: number, least: number, size: number): Range {
  const old = lengthOf(range);
  const scaled = factor < 1 ? Math.floor(old * factor) : Math.ceil(old * factor);
  const length = clamp(scaled, Math.max(1, Math.min(old, least)), size);
  return rangeFrom(range.start + anchor * (old - length), length, size);
}

export function rangeAround(position: number, length: number, size: number): Range {
  return rangeFrom(position - Math.floor(length / 2), length, size);
}
