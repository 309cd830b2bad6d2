import { computed } from "@preact/signals";
import { get, post } from "../api/client";
import type { Breakpoint, BreakpointEdit } from "../api/types";
import { type Place, placeText } from "../text/places";
import { orComplain } from "./complaints";
import { fetched } from "./fetched";
import { programId, programKey, state } from "./session";

export type Action = Breakpoint["action"];

const listed = fetched(() => {
  const program = programId.value;
  const version = state.value?.breakpoints_version;
  if (version === undefined) return null;
  return { subject: programKey.value, version, load: () => get("breakpoints", { program }) };
});

export const breakpoints = computed<readonly Breakpoint[]>(() => listed.value?.breakpoints ?? []);

export const breakpointsAreLoaded = computed(() => listed.value !== undefined);

/** Each tensor's breakpoints, by action. It may have several, with different conditions or messages. */
export const breakpointsOn = computed(() => {
  const byAction: Record<Action, Map<string, Breakpoint[]>> = { break: new Map(), watch: new Map(), log: new Map() };
  for (const point of breakpoints.value.filter((each) => each.tensor)) {
    const byTensor = byAction[point.action];
    byTensor.set(point.tensor, [...(byTensor.get(point.tensor) ?? []), point]);
  }
  return byAction;
});

export function isSame(one: Breakpoint, other: Breakpoint): boolean {
  return (Object.keys(one) as (keyof Breakpoint)[]).every((key) => one[key] === other[key]);
}

const onLines = computed(() => breakpoints.value.filter((point) => point.file));

export function breakpointsAt({ file, line }: Place): Breakpoint[] {
  return onLines.value.filter((point) => point.line === line && point.file === file);
}

/** The name of its tensor, or its file and line. */
export function placeName(point: Breakpoint): string {
  return point.file ? placeText(point) : point.tensor;
}

export function isConditional({ condition, from_hit }: Breakpoint): boolean {
  return !!condition || from_hit > 1;
}

export function plainBreakpoint(tensor: string, action: Action = "break"): Breakpoint {
  return { tensor, action, condition: "", from_hit: 0, message: "", file: "", line: 0 };
}

export function lineBreakpoint({ file, line }: Place, action: Action = "break"): Breakpoint {
  return { ...plainBreakpoint("", action), file, line };
}

export function editBreakpoints(edit: BreakpointEdit): Promise<unknown> {
  return post("edit_breakpoints", edit, programId.value);
}

/** Tensors that already have one keep it, with its condition. */
export function setBreakpoints(names: readonly string[], on: boolean, action: Action = "break"): void {
  const present = breakpointsOn.value[action];
  const add = () => names.filter((name) => !present.has(name)).map((name) => plainBreakpoint(name, action));
  void orComplain(editBreakpoints(on ? { add: add() } : { remove: names.flatMap((name) => present.get(name) ?? []) }));
}

export function toggleBreakpoints(names: readonly string[], action: Action = "break"): void {
  setBreakpoints(names, !names.some((name) => breakpointsOn.value[action].has(name)), action);
}
