import { type Signal, signal } from "@preact/signals";
import type { Axes, Mode } from "../viewer/axes";
import type { Range } from "../viewer/ranges";

/** How the viewer shows one tensor. Null leaves the choice to the tensor's shape. */
export interface Look {
  mode: Mode | null;
  slicing: string;
  compare: boolean;
  axes: Axes | null;
  /** Where each axis that is not on screen is fixed. */
  index: readonly number[];
  /** The selected element. */
  cursor: readonly number[] | null;
  rows: Range | null;
  columns: Range | null;
  /** A value from the tensor's history, and the stop at which it was chosen. */
  chosen: { sample: number; stop: number | undefined } | null;
}

export const PLAIN_LOOK: Look = {
  mode: null,
  slicing: "",
  compare: false,
  axes: null,
  index: [],
  cursor: null,
  rows: null,
  columns: null,
  chosen: null,
};

const looks = new Map<string, Signal<Look>>();

/** Kept by name, so that stepping from one breakpoint to another and back finds each tensor as it was left. */
export function lookOf(name: string): Signal<Look> {
  const look = looks.get(name) ?? signal(PLAIN_LOOK);
  looks.set(name, look);
  return look;
}
