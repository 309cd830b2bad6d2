import { Fragment } from "preact";
import type { ChainOp, Origin, ProgramState, Stop } from "../api/types";
import { MarkSign } from "../drawing/legends";
import { MARK_NAMES, MARK_ORDER } from "../drawing/marks";
import { canResume, controllable } from "../state/commands";
import { operandsOf, placeOf, showStop, visitInStop } from "../state/selection";
import { program } from "../state/session";
import { count, counted } from "../text/numbers";
import { placeText } from "../text/places";
import { Button } from "../widgets/Button";
import { Icon } from "../widgets/Icon";
import { run } from "./actions";
import { BornOn } from "./BornOn";
import { GuiltyExample } from "./GuiltyExample";
import { PlaceLink } from "./PlaceLink";
import { SaveButton } from "./Saving";

/** Where a NaN or Inf was born, how it travelled, and the ways to go on. */
export function OriginCard({ stop, origin, shown }: { stop: Stop; origin: Origin; shown: ProgramState }) {
  const place = placeOf(stop);
  const first = origin.chain[0];
  const mark = MARK_ORDER.find((each) => MARK_NAMES[each] === origin.born) ?? "nan";
  const valueless = operandsOf(origin).filter((operand) => !operand.has_value);
  return (
    <div class="origin">
      <div class="grow">
        <div class="stop-line">
          <strong>
            <MarkSign mark={mark} /> {stop.text}
          </strong>
          {first && <span title="The phase of the step">{first.phase}</span>}
          <span>step {stop.step}</span>
          {origin.is_inference && stop.batch !== null && <span>evaluation batch {stop.batch}</span>}
          {stop.program_step !== null && <span>program step {stop.program_step}</span>}
          {origin.rank !== null && <span>rank {origin.rank}</span>}
          <BornOn origin={origin} />
          {place && <PlaceLink place={place} onClick={() => showStop(stop)} />}
          {first?.library && first.op !== "input" && <PlaceLink place={first.library} />}
          {origin.size > 0 && (
            <span>
              {count(origin.bad)} of {counted(origin.size, "element")}
            </span>
          )}
          {origin.ended_in && <span class="problem">the program raised {origin.ended_in}</span>}
          <Outcome origin={origin} shown={shown} />
        </div>
        <p>
          {origin.cause}
          {valueless.map((operand) => (
            <span key={operand.name} class="muted">
              {" "}
              · {operand.label || operand.name}: {operand.description}
            </span>
          ))}
        </p>
        {origin.examples && <p class={origin.examples.worst_first.length ? "" : "muted"}>{origin.examples.text}</p>}
        {origin.remedy && (
          <p>
            <b>Remedy:</b> {origin.remedy}
          </p>
        )}
        {origin.caveat && (
          <p class="caveat">
            <Icon name="warning" /> {origin.caveat}
          </p>
        )}
        <Chain origin={origin} />
      </div>
      {origin.examples && <GuiltyExample key={stop.id} stop={stop} examples={origin.examples} />}
      {shown.status === "paused" && <WaysOn origin={origin} />}
    </div>
  );
}

/** What has become of the update. */
export function Outcome({ origin, shown }: { origin: Origin; shown: ProgramState }) {
  if (origin.is_inference) return shown.stop ? null : <span>last stop</span>;
  if (!shown.stop && shown.has_waited) {
    const wasAsked = origin.can_skip && shown.let_through !== null;
    return <span>last stop{wasAsked && (shown.let_through ? " · update let through" : " · update skipped")}</span>;
  }
  if (origin.weights_changed) return <span class="problem">weights already changed</span>;
  if (shown.stop) return <span class="good">weights not yet updated</span>;
  if (origin.ended_in) return <span class="good">weights not updated</span>;
  return origin.can_skip ? <span class="good">update skipped</span> : <span class="problem">update not skipped</span>;
}

function Chain({ origin }: { origin: Origin }) {
  // Under a trainer, the user's own line is the same for every op, and only the library's lines tell them apart.
  const isOneLine = new Set(origin.chain.map(({ file, line }) => `${file}:${line}`)).size === 1;
  return (
    <div class="chain" role="group" aria-label="Chain">
      {origin.chain.map((link, at) => (
        <Fragment key={at}>
          <ChainLink link={link} earlier={origin.chain[at - 1]} inLibrary={isOneLine} />
          <Icon name="right" />
        </Fragment>
      ))}
      <b>{origin.reached}</b>
    </div>
  );
}

function ChainLink({ link, earlier, inLibrary }: { link: ChainOp; earlier?: ChainOp; inLibrary: boolean }) {
  const { op, phase, file, line, layer, library } = link;
  const own = file && line ? { file, line } : null;
  const place = inLibrary && library ? library : own;
  const facts = [phase, layer, own && placeText(own), library && placeText(library)];
  return (
    <button
      type="button"
      title={facts.filter(Boolean).join(" · ")}
      disabled={!place}
      onClick={() => place && visitInStop(place)}
    >
      {op}
      {place && <span class="muted">{place === own ? `:${place.line}` : ` ${placeText(place)}`}</span>}
      {layer && layer !== "output" && layer !== earlier?.layer && <span class="muted"> in {lastParts(layer)}</span>}
    </button>
  );
}

/** The end of a layer's name says most, and the link's tooltip has all of it. */
function lastParts(layer: string): string {
  return layer.replace(/^.+?[./]((?:[^./]+[./]){2}[^./]+)$/, "…$1");
}

export function WaysOn({ origin }: { origin: Origin }) {
  if (origin.ended_in) {
    return (
      <div class="ways-on">
        <Button disabled={!canResume.value} onClick={() => run({ action: "continue" })}>
          Let it exit
        </Button>
        <SaveButton />
      </div>
    );
  }
  const watching = program.value?.until_spike ? "until_spike" : "until_nonfinite";
  if (origin.is_inference) {
    return (
      <div class="ways-on">
        <Button
          title="Run on until a model's output has a NaN or +Inf again"
          disabled={!canResume.value}
          onClick={() => run({ action: watching })}
        >
          Next NaN
        </Button>
        <Button
          title="Run on, and stop watching for NaN"
          disabled={!canResume.value}
          onClick={() => run({ action: "continue", let_through: true })}
        >
          Let it through
        </Button>
        <SaveButton />
      </div>
    );
  }
  return (
    <div class="ways-on">
      {origin.can_skip && (
        <Button
          title="Drop this update, and train on with clean weights until the next fault. The toolbar's buttons drop it too."
          disabled={!canResume.value}
          onClick={() => run({ action: watching, skip_update: true })}
        >
          Skip update
        </Button>
      )}
      <Button
        title={`Apply this update, and ${origin.spike ? "watch for the next spike" : "stop watching for NaN"}`}
        disabled={!canResume.value}
        onClick={() => run({ action: origin.spike ? watching : "continue", let_through: true })}
      >
        Let it through
      </Button>
      <Button
        title="Apply this update, and let the program run on without the debugger"
        disabled={!controllable.value}
        onClick={() => run({ action: "detach" })}
      >
        Detach
      </Button>
      <SaveButton />
    </div>
  );
}
