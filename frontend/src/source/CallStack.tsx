import type { Line } from "../api/types";
import { callStack, shownFrame, shownPlace, visit, visitInStop } from "../state/selection";
import { hasStops } from "../state/session";
import { counted } from "../text/numbers";
import { placeText } from "../text/places";
import { Panel } from "../widgets/Panel";
import { groupFrames } from "./frames";

export function CallStack() {
  if (!hasStops.value) return null;
  const { tensor, frames } = callStack.value;
  const place = shownPlace.value;
  // In a recursion many frames have the same line, and only one of them has its variables on screen.
  const isCurrent = (frame: Line) =>
    place?.file === frame.file && place.line === frame.line && (!!tensor || frame === frames[shownFrame.value]);
  return (
    <Panel title="Call stack" note={frames.length ? (tensor ? `of ${tensor}` : "at the stop") : ""}>
      <div class="call-stack">
        {groupFrames(frames).map((group, at) => {
          const rows = group.frames.map((frame, within) => (
            <Frame key={within} frame={frame} isCurrent={isCurrent(frame)} />
          ));
          if (!group.library) return rows;
          return (
            <details key={at} open={group.frames.some(isCurrent) || undefined}>
              <summary class="muted">{counted(rows.length, "library frame")}</summary>
              {rows}
            </details>
          );
        })}
        {!frames.length && <p class="hint">Select a tensor to see the calls that made it.</p>}
      </div>
    </Panel>
  );
}

function Frame({ frame, isCurrent }: { frame: Line; isCurrent: boolean }) {
  return (
    <button
      type="button"
      class="row"
      title={`${frame.file}:${frame.line}`}
      aria-current={isCurrent}
      onClick={() => (callStack.value.tensor === null ? visitInStop : visit)(frame)}
    >
      <span class="grow clipped">{frame.function}</span> <span class="muted clipped">{placeText(frame)}</span>
    </button>
  );
}
