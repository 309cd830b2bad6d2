import type { Colours, LiveSettings } from "../api/types";
import { remembered } from "../host/remembered";
import type { Source } from "./sources";

export type Settings = Required<Omit<LiveSettings, "colours">> & { colours: Required<Colours> };
export type CardSize = "small" | "medium" | "large" | "full";

export interface Choices extends Omit<Settings, "tensors"> {
  source: Source | null;
  size: CardSize;
  /** Whether each activation has its gradient beneath it. */
  gradients: boolean;
}

export const choices = remembered<Choices>("live", {
  source: null,
  size: "medium",
  gradients: true,
  fps: 10,
  batch_element: 0,
  show_all: false,
  mode: "values",
  window: 15,
  colours: { map: "viridis", centred: true, shared_range: false },
});

export function choose(fields: Partial<Choices>): void {
  choices.value = { ...choices.value, ...fields };
}

export function settingsFor(tensors: string[]): Settings {
  const { fps, batch_element, show_all, mode, window, colours } = choices.value;
  return { tensors, fps, batch_element, show_all, mode, window, colours };
}
