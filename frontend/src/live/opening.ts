import { signal } from "@preact/signals";
import { post } from "../api/client";
import { canPause } from "../state/commands";
import { orComplain } from "../state/complaints";
import { lookOf } from "../state/looks";
import { openInViewer } from "../state/selection";
import { programId, programKey } from "../state/session";
import { settingsFor } from "./choices";
import type { Painted } from "./SectionCard";
import { VIEWER } from "./useFrames";

const clicked = signal<{ program: unknown; painted: Painted } | null>(null);

/** The picture that was clicked to open this tensor. The viewer shows it for as long as it has no value. */
export function clickedPicture(name: string): Painted | null {
  const { program, painted } = clicked.value ?? {};
  return painted?.section.name === name && program === programKey.value ? painted : null;
}

export function forgetClick(name: string): void {
  if (clicked.peek()?.painted.section.name === name) clicked.value = null;
}

/** Opens the tensor at the card's example. A running program is asked for its next value, and does not pause. */
export function openCard(name: string, painted: Painted | undefined): void {
  clicked.value = painted?.cells ? { program: programKey.value, painted } : null;
  const { axis = null, example = null, shape = [] } = painted?.section ?? {};
  if (axis !== null && example !== null) {
    const look = lookOf(name);
    const index = shape.map((_, at) => (at === axis ? example : (look.value.index[at] ?? 0)));
    // The viewer would make tiles of a sequence's first axis, whichever axis the batch is on.
    const axes = shape.length === 3 ? { rank: 3, rows: 1 - axis, columns: 2, tiles: null } : look.value.axes;
    look.value = { ...look.value, index, axes };
  }
  if (canPause.value)
    void orComplain(post("live", { viewer: VIEWER, settings: settingsFor([]), keep: name }, programId.value));
  openInViewer(name);
}
