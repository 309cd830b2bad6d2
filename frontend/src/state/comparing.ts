import { computed, effect } from "@preact/signals";
import type { RunChoice } from "../api/types";
import { remembered } from "../host/remembered";
import { savedStops } from "./savedStops";
import { state } from "./session";

/** The run recordings beneath the log directory, newest first. */
export const recordedRuns = computed(() => savedStops.value?.runs ?? []);
/** The two recordings on screen. While there are any, they take the place of the whole tab. */
export const comparing = remembered<RunChoice | null>("comparing", null);
const comparedOn = remembered<number | null>("compared on", null);

/** Begins with the newest recording as B, and the one before it as A. */
export function compareNewest(): void {
  const [b, a = b] = recordedRuns.value.filter((run) => !run.problem);
  if (a && b) comparing.value = { a: a.id, b: b.id };
}

/** A TensorBoard that `diff --open` has started opens at its two recordings, and another forgets the last choice. */
export function followComparisons(): void {
  effect(() => {
    const server = state.value?.server;
    if (server === undefined || !savedStops.value || server === comparedOn.peek()) return;
    comparedOn.value = server;
    comparing.value = savedStops.value.compared;
  });
}
