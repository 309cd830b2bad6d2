import type { HealthRow } from "../api/types";
import { finiteRange, type Scale } from "../drawing/colours";
import { brief } from "../text/numbers";

export interface Measure {
  key: "activation_scale" | "gradient_norm" | "update_ratio" | "zeros";
  title: string;
  meaning: string;
}

export const MEASURES: readonly Measure[] = [
  { key: "activation_scale", title: "Activation scale", meaning: "Root mean square of the layer's output" },
  { key: "gradient_norm", title: "Gradient norm", meaning: "Norm of the gradients of the layer's weights" },
  { key: "update_ratio", title: "Update / weight", meaning: "Norm of the update over the norm of the weights" },
  {
    key: "zeros",
    title: "Share of zeros",
    meaning: "How much of the layer's output is exactly zero, after its ReLU if it has one",
  },
];

export function valueText({ key }: Measure, value: number): string {
  return key === "zeros" ? `${Math.round(value * 100)}%` : brief(value, 2);
}

/** Layers differ by orders of magnitude, so all but the share of zeros are coloured by their logarithm. */
export function levelOf({ key }: Measure, value: number): number {
  return key === "zeros" ? value : Math.max(-Number.MAX_VALUE, Math.log10(value));
}

export function valueOfLevel({ key }: Measure, level: number): number {
  return key === "zeros" ? level : 10 ** level;
}

/** One scale for all layers, from one whole power of ten to another, so that it seldom moves. */
export function scaleOf(measure: Measure, rows: readonly HealthRow[]): Scale {
  if (measure.key === "zeros") return { map: "viridis", low: 0, high: 1 };
  const [low, high] = finiteRange(rows.map((row) => row[measure.key].map((value) => Math.log10(value ?? 0))));
  return { map: "viridis", low: Math.floor(low), high: Math.max(Math.ceil(high), Math.floor(low) + 1) };
}
