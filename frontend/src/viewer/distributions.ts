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

/**
 * Gives each value an x of its own, as a chart needs. The values of one step share the way to the next. They are
 * numbered instead if all are of one step, or if a restarted program has counted its steps from 0 again.
 */
export function placesOf(steps: readonly number[]): { x: number[]; bySteps: boolean } {
  const bySteps = steps[0] !== steps.at(-1) && steps.every((step, at) => step >= (steps[at - 1] ?? step));
  const within = (step: number, at: number) =>
    (at - steps.indexOf(step)) / (steps.lastIndexOf(step) - steps.indexOf(step) + 1);
  return { x: steps.map((step, at) => (bySteps ? step + within(step, at) : at + 1)), bySteps };
}
