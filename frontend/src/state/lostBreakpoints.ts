import { computed, effect } from "@preact/signals";
import type { Breakpoint } from "../api/types";
import { remembered } from "../host/remembered";
import { breakpoints, breakpointsAreLoaded, isSame } from "./breakpoints";
import { isSaved, outage, program, state } from "./session";

interface Seen {
  server: number;
  project: string;
  points: readonly Breakpoint[];
}

const seen = remembered<Seen | null>("breakpoints", null);
const orphaned = remembered<Seen | null>("lost breakpoints", null);

/** The breakpoints that an earlier TensorBoard had. A program that outlives it brings them back by itself. */
export const lostBreakpoints = computed<readonly Breakpoint[]>(() => {
  const earlier = isSaved.value ? null : orphaned.value;
  if (!earlier || !breakpointsAreLoaded.value || (program.value && program.value.project !== earlier.project))
    return [];
  const present = new Set(breakpoints.value.map((point) => point.tensor));
  const isBack = (point: Breakpoint) => present.has(point.tensor) && breakpoints.value.some((b) => isSame(b, point));
  return earlier.points.filter((point) => !isBack(point));
});

export function forgetLostBreakpoints(): void {
  orphaned.value = null;
}

export function followRestarts(): void {
  const server = computed(() => state.value?.server);
  const project = computed(() => (isSaved.value ? undefined : program.value?.project));
  effect(() => {
    if (server.value === undefined || outage.value) return;
    const before = seen.peek();
    if (before && before.server !== server.value) {
      if (before.points.length) orphaned.value = before;
      seen.value = null;
    }
    if (project.value === undefined || !breakpointsAreLoaded.value) return;
    seen.value = { server: server.value, project: project.value, points: breakpoints.value };
    if (orphaned.peek()?.project === project.value && !lostBreakpoints.peek().length) forgetLostBreakpoints();
  });
}
