import type { Levels, RecentStep, StepSpan } from "../api/types";

export const MEASURES = { loss: "Loss", gradient_norm: "Gradient norm", learning_rate: "Learning rate" } as const;
export type Measure = keyof typeof MEASURES;
export const MEASURE_KEYS = Object.keys(MEASURES) as Measure[];

// A spike this many times the usual level would flatten everything else on a linear scale.
const RANGE_FOR_LOGARITHM = 30;
// Over more steps than this without a check, a line would show a course that nobody has seen.
const LONGEST_BRIDGE = 8;

export function spanOfStep({ step, ...numbers }: RecentStep): StepSpan {
  const levels = (value: number | null): Levels | null =>
    value === null ? null : { low: value, mean: value, high: value, peak_step: step, count: 1 };
  return {
    first_step: step,
    last_step: step,
    updates: 1,
    loss: levels(numbers.loss),
    gradient_norm: levels(numbers.gradient_norm),
    learning_rate: levels(numbers.learning_rate),
  };
}

export interface Axis {
  low: number;
  high: number;
  isLogarithmic: boolean;
  /** Gives 0 for `low` and 1 for `high`. */
  share: (value: number) => number;
}

/** A logarithmic axis ends at the smallest mean above 0, and what lies below that is drawn at its foot. */
export function axisFor(levels: readonly Levels[]): Axis {
  const [lowest, high] = [Math.min(...levels.map((each) => each.low)), Math.max(...levels.map((each) => each.high))];
  const means = levels.map((each) => each.mean).sort((one, other) => one - other);
  const isLogarithmic = lowest >= 0 && high > RANGE_FOR_LOGARITHM * (means[means.length >> 1] || high);
  const low = isLogarithmic ? (means.find((mean) => mean > 0) as number) : lowest;
  const level = isLogarithmic ? (value: number) => Math.log(Math.max(value, low)) : (value: number) => value / 2;
  const range = level(high) - level(low);
  return { low, high, isLogarithmic, share: (value) => (range ? (level(value) - level(low)) / range : 0.5) };
}

/** Gives the runs of spans that have the measure and follow each other without a long gap. */
export function stretches(spans: readonly StepSpan[], measure: Measure): StepSpan[][] {
  const found: StepSpan[][] = [];
  for (const [at, span] of spans.entries()) {
    const before = spans[at - 1];
    if (!span[measure]) continue;
    if (before?.[measure] && span.first_step - before.last_step <= LONGEST_BRIDGE) found.at(-1)?.push(span);
    else found.push([span]);
  }
  return found;
}

export function spanNearest(spans: readonly StepSpan[], step: number): StepSpan | undefined {
  const distance = (span: StepSpan) => Math.max(span.first_step - step, step - span.last_step, 0);
  return spans.reduce<StepSpan | undefined>(
    (best, span) => (best && distance(best) <= distance(span) ? best : span),
    undefined,
  );
}
