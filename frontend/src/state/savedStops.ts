import { computed } from "@preact/signals";
import { get } from "../api/client";
import type { SavedRow } from "../api/types";
import { fetched } from "./fetched";
import { programId, state } from "./session";

export const savedStops = fetched(
  () =>
    state.value && { subject: `${state.value.server}`, version: state.value.saved_version, load: () => get("saved") },
);

/** Newest first. Each has the parts that a job's ranks have saved of one stop, in order of rank, or a stop alone. */
export const savedGroups = computed(() => {
  const groups = new Map<string, SavedRow[]>();
  for (const row of savedStops.value?.rows ?? []) groups.set(row.group, [...(groups.get(row.group) ?? []), row]);
  return [...groups.values()].map((parts) => parts.toSorted((one, other) => (one.rank ?? 0) - (other.rank ?? 0)));
});

/** The parts of the saved stop on screen. A program has none. */
export const savedParts = computed(
  () => savedGroups.value.find((parts) => parts.some((part) => part.id === programId.value)) ?? [],
);
