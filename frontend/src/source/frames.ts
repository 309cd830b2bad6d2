import type { Line } from "../api/types";

/** One of the user's frames, or a run of library frames. */
export interface FrameGroup {
  library: boolean;
  frames: Line[];
}

/** Innermost first, as debuggers list them. */
export function groupFrames(outermostFirst: readonly Line[]): FrameGroup[] {
  const groups: FrameGroup[] = [];
  for (const frame of outermostFirst.toReversed()) {
    const last = groups.at(-1);
    if (frame.library && last?.library) last.frames.push(frame);
    else groups.push({ library: frame.library, frames: [frame] });
  }
  return groups;
}
