import { useLayoutEffect } from "preact/hooks";
import { get } from "../api/client";
import type { Operand, Origin, SampleRow } from "../api/types";
import { run } from "../controls/actions";
import { clickedPicture, forgetClick } from "../live/opening";
import { type Painted, SectionCard, tensorNames } from "../live/SectionCard";
import { breakpointsOn, setBreakpoints } from "../state/breakpoints";
import { hasFailed, isOlder, tensorsByName } from "../state/catalog";
import { canPause, controllable } from "../state/commands";
import { useFetched } from "../state/fetched";
import { lookOf } from "../state/looks";
import {
  closePane,
  isComputed,
  lastStop,
  operandsOf,
  pinned,
  shownFrame,
  titleOfPane,
  togglePin,
} from "../state/selection";
import { aboutProgram, isSaved, program } from "../state/session";
import { shapeText } from "../text/tensors";
import { Button } from "../widgets/Button";
import { Empty } from "../widgets/Empty";
import { Slider } from "../widgets/fields";
import { Name } from "../widgets/Name";
import { Explorer } from "./Explorer";

const NOT_LATEST = "This is an earlier value. Move History to its end to set the present one.";

/** One tensor, at its latest value or at the one chosen from its history. A new stop returns to the latest. */
export function Pane({ name, compact }: { name: string; compact: boolean }) {
  const frame = isComputed(name) ? shownFrame.value : undefined;
  const details = useFetched(
    aboutProgram(
      name,
      (shown) =>
        `${shown.readings_version}:${shown.stop?.id}:${shown.status === "paused"}:${shown.log_version}:${frame}`,
      (program) => get("details", { program, tensor: name, frame }),
    ),
  );
  const look = lookOf(name);
  const { chosen } = look.value;
  const setChosen = (next: typeof chosen) => {
    look.value = { ...look.value, chosen: next };
  };
  // A pane that is opened again shows the latest value.
  useLayoutEffect(() => () => setChosen(null), [name]);
  useLayoutEffect(() => () => forgetClick(name), [name]);
  const stop = lastStop.value;
  // A variable that this frame lacks must not go on showing another frame's numbers.
  const history = (details.error && isComputed(name) ? null : details.value?.history) ?? [];
  const found = chosen && chosen.stop === stop?.id ? history.findIndex((each) => each.id >= chosen.sample) : -1;
  const position = found < 0 ? history.length - 1 : found;
  const sample = history[position];
  const choose = (at: number) =>
    setChosen(history[at] && at < history.length - 1 ? { sample: history[at].id, stop: stop?.id } : null);
  const lacksValue = details.value && position === history.length - 1 && sample?.unavailable !== null;
  const picture = lacksValue ? clickedPicture(name) : null;
  return (
    <section class="pane" aria-label={`Viewer of ${titleOfPane(name)}`} aria-busy={details.busy}>
      <Header name={name} sample={sample} />
      {picture ? (
        <LivePicture painted={picture} unavailable={sample?.unavailable} />
      ) : sample ? (
        <Explorer
          name={name}
          compact={compact}
          history={history}
          position={position}
          onPosition={choose}
          whyNotEditable={details.value?.why_not_editable ?? (position < history.length - 1 ? NOT_LATEST : null)}
        />
      ) : details.error ? (
        <Empty title={details.error} />
      ) : (
        details.value && <NoValue name={name} />
      )}
      {sample && history.length > 1 && (
        <div class="bar">
          <span class="muted">History</span>
          <Slider label="History" value={position} max={history.length - 1} onChange={choose} />
          <span class="muted">
            {position + 1} of {history.length}
          </span>
        </div>
      )}
    </section>
  );
}

function partText({ chain: [first], inputs, kind }: Origin, operand: Operand): string {
  if (kind === "exception") return operand.label || operand.name;
  if (first?.op === "input") return "value as it entered";
  const at = inputs.indexOf(operand);
  const part = `${at < 0 ? "output" : inputs.length > 1 ? `input ${at}` : "input"} of ${first?.op}`;
  // A title has little room, and the end of a long name says most.
  return operand.label ? `${operand.label.replace(/^.+\.([^.]+\.[^.]+)$/, "…$1")}, ${part}` : part;
}

function Header({ name, sample }: { name: string; sample: SampleRow | undefined }) {
  const origin = lastStop.value?.origin;
  const operand = operandsOf(origin).find((each) => each.name === name);
  const part = origin && operand && partText(origin, operand);
  return (
    <>
      <header>
        <h2
          class={operand ? "clipped operand" : "clipped"}
          title={operand ? `${name}: ${operand.description}` : titleOfPane(name)}
        >
          {part ?? (isComputed(name) ? titleOfPane(name) : <Name name={name} peers={tensorNames.value} />)}
        </h2>
        {sample && (
          <span class="muted">
            {sample.dtype} {shapeText(sample.shape)}
          </span>
        )}
        {sample &&
          (isOlder(sample) ? (
            <span class="tag older when clipped" title="This value is not of the batch that the program is at now">
              from {sample.when}
            </span>
          ) : (
            <span class="muted when clipped">{sample.when}</span>
          ))}
        <Button kind="quiet" icon="close" label={`Close ${titleOfPane(name)}`} onClick={() => closePane(name)} />
      </header>
      {operand?.overwritten && <p class="bar caveat">Overwritten in place: this is not what the op was given.</p>}
    </>
  );
}

/** A card was clicked in Live, and the tensor's value has not come, or cannot. */
function LivePicture({ painted, unavailable }: { painted: Painted; unavailable: string | null | undefined }) {
  const { name, moment } = painted.section;
  const why = unavailable
    ? `There is no whole value: ${unavailable}.`
    : canPause.value
      ? "Fetching the next whole value…"
      : "The whole value was not kept.";
  return (
    <>
      <div class="notice">
        <span class="grow">
          This is Live's picture of step {moment.step}. {why}
        </span>
        {controllable.value && (
          <Button onClick={() => run({ action: "to_tensor", tensors: [name] })}>Run to here</Button>
        )}
      </div>
      <div class="still">
        <SectionCard name={name} painted={painted} />
      </div>
    </>
  );
}

function NoValue({ name }: { name: string }) {
  const isPoint = tensorsByName.value.get(name)?.kind === "point";
  const { break: breaks, watch: watches } = breakpointsOn.value;
  if (tensorsByName.value.get(name)?.kind === "origin" && program.value?.has_waited === false) {
    return (
      <Empty title="Too large to send">
        <p>The program did not wait at this fault. A stop that it pauses at, or saves, has this value.</p>
      </Empty>
    );
  }
  if (isSaved.value || hasFailed.value) {
    return (
      <Empty title={isPoint ? "A place to stop at, with no value" : "No value at this stop"}>
        {!isPoint && <p>The step had not computed {name} when it stopped, or its value was not kept.</p>}
      </Empty>
    );
  }
  if (!program.value?.capabilities.can_pause) {
    return (
      <Empty title="This program sends pictures, not values">
        <p>Watch {name} in Live. To look at its numbers, attach the program to the debugger's port.</p>
        <Button onClick={() => togglePin(name)}>
          {pinned.value.includes(name) ? "Unpin from Live" : "Pin to Live"}
        </Button>
      </Empty>
    );
  }
  return (
    <Empty title={isPoint ? "A place to stop at, with no value" : "No value yet"}>
      <p>
        {isPoint
          ? "Stop here to look at the weights and their gradients."
          : "A value is kept when the program stops at or after the tensor, or when it is recorded."}
      </p>
      <div class="buttons">
        <Button disabled={!controllable.value} onClick={() => run({ action: "to_tensor", tensors: [name] })}>
          Run to here
        </Button>
        <Button disabled={breaks.has(name)} onClick={() => setBreakpoints([name], true)}>
          Break here
        </Button>
        {!isPoint && (
          <Button disabled={watches.has(name)} onClick={() => setBreakpoints([name], true, "watch")}>
            Record without pausing
          </Button>
        )}
      </div>
    </Empty>
  );
}
