import { batch, computed, effect, signal, untracked } from "@preact/signals";
import { get } from "../api/client";
import type { Line, Operand, Origin, Stop } from "../api/types";
import { remembered } from "../host/remembered";
import { type Place, userLine } from "../text/places";
import { tensorsByName } from "./catalog";
import { fetched } from "./fetched";
import { isConnected } from "./following";
import { lookOf, PLAIN_LOOK } from "./looks";
import { aboutProgram, isSaved, onlyShowsLive, program, programKey } from "./session";

export type View = "Tensor" | "Live" | "Health" | "Graph" | "Timeline" | "About";
export const VIEWS: readonly View[] = ["Tensor", "Live", "Health", "Graph", "Timeline", "About"];
const hasChecklist = computed(() => !!(program.value?.finding_count || program.value?.has_checklist));
/** Live needs a program that runs, and About tells of a saved stop. That has Health only for what had been found. */
export const offeredViews = computed<readonly View[]>(() =>
  VIEWS.filter((name) =>
    isSaved.value ? name !== "Live" && (name !== "Health" || hasChecklist.value) : name !== "About",
  ),
);

const MOST_BESIDE = 5;
const MOST_OPERANDS_OF_EXCEPTION = 2;
// These are places, with no value. Stopping at one leaves the viewer on the weight that is being followed.
const POINTS = new Set(["step.start", "optimizer.before_step", "optimizer.after_step"]);

export const view = remembered<View>("view", "Tensor");
/** The tree, the graph, the source and the viewer all show this one. */
export const selected = remembered<string | null>("selected", null);
export const beside = remembered<readonly string[]>("beside", []);
export const pinned = remembered<readonly string[]>("pinned", []);
/** Whether the side panes are hidden, to give the view the whole tab. */
export const widened = signal(false);

const stackOwner = remembered<"stop" | "tensor">("stack", "stop");
const visited = signal<Place | null>(null);
const chosenFrame = signal<{ stop: number; place: number } | null>(null);
const followedStop = remembered<number | null>("stop", null);

export const lastStop = computed(() => program.value?.last_stop ?? null);
export const currentTensor = computed(() => program.value?.stop?.tensor ?? null);

/** The viewer shows a variable or an expression under a name that starts with this. */
const COMPUTED = "=";
export const computedName = (expression: string) => COMPUTED + expression;
export const isComputed = (name: string) => name.startsWith(COMPUTED) && !tensorsByName.value.has(name);
export const titleOfPane = (name: string) => (isComputed(name) ? name.replace(/^=\$?/, "") : name);
export const selectedTensor = computed(() =>
  selected.value !== null && isComputed(selected.value) ? null : selected.value,
);

/** The place in the stop's stack whose variables Locals, Watch and the viewer read. */
export const shownFrame = computed(() => {
  const stop = lastStop.value;
  if (!stop) return -1;
  if (chosenFrame.value?.stop === stop.id) return chosenFrame.value.place;
  const own = stop.reason === "line" ? -1 : stop.stack.findLastIndex((frame) => !frame.library);
  return own < 0 ? stop.stack.length - 1 : own;
});

const selectedDetails = fetched(() => {
  const tensor = selected.value;
  if (stackOwner.value !== "tensor" || tensor === null || !tensorsByName.value.has(tensor)) return null;
  return aboutProgram(
    tensor,
    (shown) => shown.catalog_version,
    (program) => get("details", { program, tensor }),
  );
});

export function stackOf(stop: Stop | null): readonly Line[] {
  return (stop?.origin?.stack.length ? stop.origin.stack : stop?.stack) ?? [];
}

/** An origin names its line itself: for a backward op, that is the forward op's. */
export function placeOf(stop: Stop | null): Place | null {
  if (stop?.reason === "line") return stop.stack.at(-1) ?? null;
  const first = stop?.origin?.chain[0];
  return first?.file && first.line ? { file: first.file, line: first.line } : userLine(stackOf(stop));
}

/** The stop's stack; or, once the user selects a tensor, the one that made it. */
export const callStack = computed(() =>
  stackOwner.value === "stop"
    ? { tensor: null, frames: stackOf(lastStop.value) }
    : { tensor: selected.value, frames: selectedDetails.value?.stack ?? [] },
);

export const shownPlace = computed(
  () => visited.value ?? (stackOwner.value === "stop" ? placeOf(lastStop.value) : userLine(callStack.value.frames)),
);

export function visit(place: Place): void {
  batch(() => {
    visited.value = { file: place.file, line: place.line };
    widened.value = false;
  });
}

/** Shows a line that the stop's card names. If one of the stop's frames is at it, Locals turns to that frame. */
export function visitInStop(place: Place): void {
  const stop = lastStop.value;
  const frames = stackOf(stop);
  const same = frames.indexOf(place as Line);
  const at = same < 0 ? frames.findLastIndex(({ file, line }) => file === place.file && line === place.line) : same;
  batch(() => {
    if (stop && at >= 0) {
      stackOwner.value = "stop";
      chosenFrame.value = { stop: stop.id, place: at };
    }
    visit(place);
  });
}

export function select(name: string): void {
  batch(() => {
    leaveOrigin();
    selected.value = name;
    if (isComputed(name) && stackOwner.value === "stop") return;
    stackOwner.value = isComputed(name) ? "stop" : "tensor";
    visited.value = chosenFrame.value = null;
  });
}

export function openInViewer(name: string): void {
  batch(() => {
    select(name);
    view.value = "Tensor";
  });
}

/** For a tensor that the stop's card names. The source stays at the stop's line. */
export function openFromStop(name: string): void {
  batch(() => {
    openInViewer(name);
    stackOwner.value = "stop";
  });
}

export function openBeside(name: string): void {
  batch(() => {
    if (selected.value === null) select(name);
    else beside.value = [...beside.value.filter((each) => each !== name), name].slice(-MOST_BESIDE);
    view.value = "Tensor";
  });
}

export function closePane(name: string): void {
  batch(() => {
    const [first = null, ...rest] = [selected.value, ...beside.value].filter((each) => each && each !== name);
    selected.value = first;
    beside.value = rest as string[];
  });
}

export function togglePin(name: string): void {
  const others = pinned.value.filter((each) => each !== name);
  pinned.value = others.length < pinned.value.length ? others : [...others, name];
}

export function operandsOf(origin: Origin | null | undefined): Operand[] {
  if (!origin?.output) return origin?.inputs ?? [];
  // No op computed a value that came in bad, so its input and its output are the same.
  return origin.chain[0]?.op === "input" ? [origin.output] : [...origin.inputs, origin.output];
}

/** Points the viewer and the source at the stop. */
export function showStop(stop: Stop): void {
  batch(() => {
    stackOwner.value = "stop";
    visited.value = chosenFrame.value = null;
    const [first, ...rest] = aimAtOperands(stop);
    if (first) {
      selected.value = first;
      beside.value = rest;
      view.value = "Tensor";
      return;
    }
    leaveOrigin();
    if (stop.reason === "spike") view.value = "Timeline";
    if (stop.reason === "examined") view.value = "Health";
    if (stop.tensor === null || POINTS.has(stop.tensor)) return;
    selected.value = stop.tensor;
    if (view.value !== "Graph" && stop.reason !== "spike") view.value = "Tensor";
  });
}

function aimAtOperands(stop: Stop): string[] {
  const operands = operandsOf(stop.origin).filter((each) => each.has_value);
  for (const { name, first_bad } of operands) {
    lookOf(name).value = { ...PLAIN_LOOK, mode: "Numbers", cursor: first_bad, index: first_bad ?? [] };
  }
  const names = operands.map((each) => each.name);
  if (stop.origin?.kind === "exception") return names.slice(0, MOST_OPERANDS_OF_EXCEPTION);
  // Of an op's many inputs, as a batch norm's, only one that the cause names is worth the room beside the output.
  const blamed = operands.filter((each) => each.label && stop.origin?.cause.includes(` ${each.label} `));
  return blamed.length ? [...new Set([...blamed.map((each) => each.name), ...names.slice(-1)])] : names;
}

/** The origin's operands open together, and close together when the user turns to something else. */
function leaveOrigin(): void {
  const kept = beside.value.filter((name) => tensorsByName.value.get(name)?.kind !== "origin");
  if (kept.length < beside.value.length) beside.value = kept;
}

/** A program that skips faults trains on, and must not take the view from what the user is watching each time. */
function wouldInterrupt(): boolean {
  const shown = program.value;
  if (!shown || shown.has_waited || !isConnected(shown) || shown.last_stop?.origin?.ended_in) return false;
  const kind = tensorsByName.value.get(selected.value ?? "")?.kind;
  return view.value !== "Tensor" || (kind !== undefined && kind !== "origin");
}

export function followStops(): void {
  const stopId = computed(() => lastStop.value?.id);
  effect(() => {
    if (stopId.value === undefined) return;
    untracked(() => {
      const stop = lastStop.value as Stop;
      // After a reload the stop is not news, and the user's own selection stands.
      if (stop.id === followedStop.value || wouldInterrupt()) aimAtOperands(stop);
      else showStop(stop);
      followedStop.value = stop.id;
    });
  });
  effect(() => {
    void programKey.value;
    visited.value = null;
    if (onlyShowsLive.value) view.value = "Live";
  });
  effect(() => {
    if (program.value && !offeredViews.value.includes(view.value)) view.value = "Tensor";
  });
}
