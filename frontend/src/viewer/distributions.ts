import type { Summary } from "../api/types";
import { clamp } from "../text/numbers";

/**
 * Puts the sketches of many values on one scale from `low` to `high`, as a [levels, values] array
 * with the highest level first. Each value's fullest level is 1.
 */
export function stackSketches(summaries: readonly (Summary | null)[], low: number, high: number, levels: number) {
  const grid = new Float32Array(levels * summaries.length);
  const levelOf = (value: number) =>
    high > low ? ((value / 2 - low / 2) / (high / 2 - low / 2)) * levels : levels / 2;
  summaries.forEach((summary, column) => {
    if (!summary || summary.min === null || summary.max === null) return;
    const [bottom, top] = [levelOf(summary.min), levelOf(summary.max)];
    const width = (top - bottom) / summary.bins.length;
    const masses = new Float64Array(levels);
    summary.bins.forEach((mass, bin) => {
      const [from, to] = [bottom + bin * width, bottom + (bin + 1) * width];
      const first = clamp(Math.floor(from), 0, levels - 1);
      const last = clamp(Math.ceil(to) - 1, first, levels - 1);
      for (let level = first; level <= last; level++) {
        const share = first === last ? 1 : (Math.min(to, level + 1) - Math.max(from, level)) / width;
        masses[level] = (masses[level] as number) + mass * share;
      }
    });
    const fullest = Math.max(...masses) || 1;
    masses.forEach((mass, level) => {
      grid[(levels - 1 - level) * summaries.length + column] = mass / fullest;
    });
  });
  return grid;
}
