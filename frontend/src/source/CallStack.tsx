import type { Line } from "../api/types";
import { callStack, shownPlace, visit } from "../state/selection";
import { hasStops } from "../state/session";
import { counted } from "../text/numbers";
import { placeText } from "../text/places";
import { Panel } from "../widgets/Panel";
import { groupFrames } from "./frames";

export function CallStack() {
  if (!hasStops.value) return null;
  const { tensor, frames } = callStack.value;
  return (
    <Panel title="Call stack" note={frames.length ? (tensor ? `of ${tensor}` : "at the stop") : ""}>
      <div class="call-stack">
        {groupFrames(frames).map((group, at) => {
          const rows = group.frames.map((frame, within) => <Frame key={within} frame={frame} />);
          if (!group.library) return rows;
          return (
            <details key={at}>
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

function Frame({ frame }: { frame: Line }) {
  const place = shownPlace.value;
  return (
    <button
      type="button"
      class="row"
      title={`${frame.file}:${frame.line}`}
      aria-current={place?.file === frame.file && place.line === frame.line}
      onClick={() => visit(frame)}
    >
      <span class="grow clipped">{frame.function}</span> <span class="muted clipped">{placeText(frame)}</span>
    </button>
  );
}
