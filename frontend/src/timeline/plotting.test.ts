import { expect, test } from "vitest";
import type { Levels } from "../api/types";
import { axisFor, spanNearest, spanOfStep, stretches } from "./plotting";

const spansOf = (losses: Record<number, number | null>) =>
  Object.entries(losses).map(([step, loss]) =>
    spanOfStep({ step: Number(step), loss, gradient_norm: null, learning_rate: null }),
  );
const axisOf = (...losses: number[]) => axisFor(spansOf({ ...losses }).map((span) => span.loss as Levels));

test("a spike makes the axis logarithmic, unless a value is negative", () => {
  expect(axisOf(1, 2, 3).isLogarithmic).toBe(false);
  expect(axisOf(0, 1, 1, 100, 10000).share(100)).toBeCloseTo(0.5);
  expect(axisOf(-1, 1, 1, 10000).isLogarithmic).toBe(false);
});

test("a constant measure lies in the middle, and the largest floats fit", () => {
  expect(axisOf(0, 0).share(0)).toBe(0.5);
  expect(axisOf(-1.7e308, 1.7e308).share(0)).toBe(0.5);
});

test("no line crosses steps that were not checked", () => {
  const spans = spansOf({ 0: 1, 1: 1, 3: 1, 4: null, 5: 1, 90: 1 });
  expect(stretches(spans, "loss").map((run) => run.map((span) => span.first_step))).toEqual([[0, 1, 3], [5], [90]]);
  expect(spanNearest(spans, 60)?.first_step).toBe(90);
});
