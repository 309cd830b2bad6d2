import { computed, signal } from "@preact/signals";
import { post, Refused } from "../api/client";
import type { Command } from "../api/types";
import { isConnected } from "./following";
import { outage, program, programRow, refresh } from "./session";

const answered = signal<number | null>(null);

/** The stock client's connection outlives Detach, so it can be paused again. */
export const controllable = computed(() => {
  const shown = program.value;
  if (!shown?.capabilities.can_pause || outage.value) return false;
  return isConnected(shown) || (shown.status === "detached" && shown.capabilities.outlives_detach);
});

/** A rank that waits on a paused one can release it. */
export const canResume = computed(() => {
  const stop = program.value?.stop;
  if (program.value?.saving) return false;
  return controllable.value && (stop ? stop.id !== answered.value : !!programRow.value?.waits_for_ranks.length);
});

export const canStep = computed(() => canResume.value && !!program.value?.stop?.can_step);

export const canFindSpikes = computed(() => controllable.value && !!program.value?.capabilities.finds_origins);

export const canPause = computed(() => controllable.value && !program.value?.stop);

/** Sends the command as the answer to the stop on screen. */
export async function command(asked: Omit<Command, "stop">): Promise<void> {
  const shown = program.value;
  if (!shown) return;
  const stop = shown.stop?.id ?? null;
  answered.value = asked.action === "pause" ? null : stop;
  try {
    await post("command", { ...asked, stop }, shown.id);
  } catch (error) {
    answered.value = null;
    // Another tab answered this stop first. Showing the present state is all there is to do.
    if (!(error instanceof Refused && error.status === 409)) throw error;
    refresh();
  }
}
