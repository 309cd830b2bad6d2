import { Fragment } from "preact";
import type { Line, Operand, Origin, Stop } from "../api/types";
import { openFromStop, placeOf, showStop, stackOf, visitInStop } from "../state/selection";
import { program } from "../state/session";
import { placeText } from "../text/places";
import { Button } from "../widgets/Button";
import { Dialog, openDialog } from "../widgets/Dialog";
import { Icon } from "../widgets/Icon";
import { BornOn } from "./BornOn";
import { GuiltyExample } from "./GuiltyExample";
import { WaysOn } from "./OriginCard";
import { PlaceLink } from "./PlaceLink";

const MOST_FRAMES = 6;

/** Where an exception was raised, what it says, and the tensors that went in. */
export function ExceptionCard({ stop, origin }: { stop: Stop; origin: Origin }) {
  const place = placeOf(stop);
  const first = origin.chain[0];
  const frames = [...stackOf(stop).filter((frame) => !frame.library), ...(first?.library ? [first.library] : [])];
  return (
    <div class="origin">
      <div class="grow">
        <div class="stop-line">
          <strong>{stop.text}</strong>
          {first && <span title="The phase of the step">{first.phase}</span>}
          <span>step {stop.step}</span>
          {stop.batch !== null && <span>evaluation batch {stop.batch}</span>}
          {stop.program_step !== null && <span>program step {stop.program_step}</span>}
          {origin.rank !== null && <span>rank {origin.rank}</span>}
          <BornOn origin={origin} />
          {place && <PlaceLink place={place} onClick={() => showStop(stop)} />}
          {origin.traceback && <TracebackButton traceback={origin.traceback} />}
        </div>
        {origin.cause && <p class="exception-message">{origin.cause}</p>}
        {origin.inputs.length > 0 && <Operands operands={origin.inputs} />}
        {origin.examples && <p>{origin.examples.text}</p>}
        {frames.length > 1 && <Frames frames={frames} />}
      </div>
      {origin.examples && <GuiltyExample key={stop.id} stop={stop} examples={origin.examples} />}
      {program.value?.status === "paused" && <WaysOn origin={origin} />}
    </div>
  );
}

function Operands({ operands }: { operands: readonly Operand[] }) {
  return (
    <ul class="operands" aria-label="What went in">
      {operands.map(({ name, label, description, has_value }) => (
        <li key={name}>
          {has_value ? (
            <Button kind="link" title={`Show ${label || name} in the viewer`} onClick={() => openFromStop(name)}>
              {label || name}
            </Button>
          ) : (
            <span class="clipped">{label || name}</span>
          )}
          <span class="clipped" title={description}>
            {description.replace(/, 0 NaN, 0 Inf$/, "")}
          </span>
        </li>
      ))}
    </ul>
  );
}

/** The user's own calls, and the library's line that they led to. The Call stack panel has all the frames. */
function Frames({ frames }: { frames: readonly Line[] }) {
  return (
    <div class="chain" role="group" aria-label="Calls">
      {frames.length > MOST_FRAMES && "…"}
      {frames.slice(-MOST_FRAMES).map((frame, at) => (
        <Fragment key={at}>
          {at > 0 && <Icon name="right" />}
          <button type="button" title={`${frame.file}:${frame.line}`} onClick={() => visitInStop(frame)}>
            {frame.function} <span class="muted">{placeText(frame)}</span>
          </button>
        </Fragment>
      ))}
    </div>
  );
}

export function TracebackButton({ traceback }: { traceback: string }) {
  const show = () =>
    openDialog(
      <Dialog title="Traceback" wide>
        {/* biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it. */}
        <pre class="traceback" tabIndex={0}>
          {traceback}
        </pre>
      </Dialog>,
    );
  return (
    <Button kind="link" onClick={show}>
      Full traceback
    </Button>
  );
}
