import { batch, computed, effect, signal } from "@preact/signals";
import { followChanges } from "../api/changes";
import { get, Refused } from "../api/client";
import type { ProgramState, State } from "../api/types";
import { visible } from "../host/frame";
import { remembered } from "../host/remembered";
import { complaint } from "./complaints";
import type { Wanted } from "./fetched";
import { FOLLOWING_NEWEST, follow, groupOf } from "./following";

const PATIENCE_SECONDS = 15;
const RETRY_MS = 1000;

export const state = signal<State | null>(null);
/** Why the state on screen may be out of date. */
export const outage = signal<string | null>(null);
export const needsToken = signal(false);
export const program = computed(() => state.value?.program ?? null);
export const programId = computed(() => program.value?.id);
export const hasLayers = computed(() => !!program.value?.capabilities.has_layers);
export const isSaved = computed(() => !!program.value?.capabilities.is_saved);
/** Whether there can be a stop to show, with its call stack and its values. */
export const hasStops = computed(() => isSaved.value || !!program.value?.capabilities.can_pause);
/** Beholder sends pictures and never pauses, so Live is the only view with something to show. */
export const onlyShowsLive = computed(() => hasLayers.value && !hasStops.value);
export const programRow = computed(() => state.value?.programs.find((each) => each.id === programId.value));
export const ranks = computed(() => (programRow.value ? groupOf(state.value?.programs ?? [], programRow.value) : []));

// A restarted TensorBoard counts its programs, samples and versions from 1 again.
const outages = signal(0);
/** Tells the program on screen from any other, even one with the same id on an earlier server. */
export const programKey = computed(() => `${outages.value}:${state.value?.server}:${programId.value}`);

const following = remembered("following", FOLLOWING_NEWEST);
const followedServer = remembered<number | null>("server", null);
let refreshing = false;
let outdated = false;
// Also set while the tab is hidden and asks nothing, so that a restart in that time is not missed.
let interrupted = false;

export function followServer(): void {
  followChanges((lost) => {
    interrupted ||= lost;
    refresh();
  });
  effect(() => {
    if (visible.value) refresh();
  });
}

export function pickProgram(id: string): void {
  following.value = { ...following.value, shown: id, picked: true };
  refresh();
}

export function refresh(): void {
  outdated = true;
  if (!refreshing && visible.peek()) void catchUp();
}

async function catchUp(): Promise<void> {
  refreshing = true;
  try {
    while (outdated) {
      outdated = false;
      const asked = following.peek().shown;
      const reply = await get("state", { program: asked ?? undefined }, PATIENCE_SECONDS);
      if (asked === following.peek().shown) accept(reply, asked);
    }
  } catch (error) {
    outage.value = error instanceof Refused ? error.message : "TensorBoard is unreachable.";
    needsToken.value = error instanceof Refused && error.needsToken;
    setTimeout(refresh, RETRY_MS);
  }
  refreshing = false;
}

function accept(reply: State, asked: string | null): void {
  const saved = reply.program?.capabilities.is_saved ? reply.program.id : null;
  const isSameServer = followedServer.value === reply.server;
  followedServer.value = reply.server;
  if (isSameServer && isSaved.value && asked === programId.value && asked !== reply.program?.id)
    complaint.value = "The saved stop that was open has been removed, or can no longer be read.";
  // A new TensorBoard may have been started to show another saved stop.
  const next = saved && asked && !isSameServer ? FOLLOWING_NEWEST : follow(reply.programs, following.value, saved);
  following.value = next;
  if (next.shown !== (reply.program?.id ?? null)) {
    outdated = true;
    return;
  }
  batch(() => {
    if (interrupted || outage.value) outages.value++;
    interrupted = false;
    outage.value = null;
    needsToken.value = false;
    state.value = reply;
  });
}

/** Something about the program on screen, to be fetched again when `version` changes. */
export function aboutProgram<T>(
  topic: string,
  version: (shown: ProgramState) => string | number,
  load: (program: string) => Promise<T>,
): Wanted<T> | null {
  const shown = program.value;
  return shown && { subject: `${programKey.value}:${topic}`, version: version(shown), load: () => load(shown.id) };
}
