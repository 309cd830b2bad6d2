import { Fragment } from "preact";
import type { ChainOp, Origin, Stop } from "../api/types";
import { MarkSign } from "../drawing/legends";
import { MARK_NAMES, MARK_ORDER } from "../drawing/marks";
import { canResume, controllable } from "../state/commands";
import { operandsOf, placeOf, showStop, visit } from "../state/selection";
import { count, counted } from "../text/numbers";
import { placeText } from "../text/places";
import { Button } from "../widgets/Button";
import { Icon } from "../widgets/Icon";
import { run } from "./actions";
import { PlaceLink } from "./PlaceLink";

/** Where a NaN or Inf was born, how it travelled, and the ways to go on. */
export function OriginCard({ stop, origin, over }: { stop: Stop; origin: Origin; over: boolean }) {
  const place = placeOf(stop);
  const mark = MARK_ORDER.find((each) => MARK_NAMES[each] === origin.born) ?? "nan";
  const valueless = operandsOf(origin).filter((operand) => !operand.has_value);
  return (
    <div class="origin">
      <div class="grow">
        <div class="stop-line">
          <strong>
            <MarkSign mark={mark} /> {stop.text}
          </strong>
          {origin.chain[0] && <span title="The phase of the step">{origin.chain[0].phase}</span>}
          <span>step {stop.step}</span>
          {stop.program_step !== null && <span>program step {stop.program_step}</span>}
          {origin.rank !== null && <span>rank {origin.rank}</span>}
          {place && <PlaceLink place={place} onClick={() => showStop(stop)} />}
          {origin.size > 0 && (
            <span>
              {count(origin.bad)} of {counted(origin.size, "element")}
            </span>
          )}
          {over ? (
            <span>last stop</span>
          ) : (
            <span class={origin.weights_changed ? "problem" : "good"}>
              {origin.weights_changed ? "weights already changed" : "weights not yet updated"}
            </span>
          )}
        </div>
        <p>
          {origin.cause}
          {valueless.map((operand) => (
            <span key={operand.name} class="muted">
              {" "}
              · {operand.name}: {operand.description}
            </span>
          ))}
        </p>
        {origin.caveat && (
          <p class="caveat">
            <Icon name="warning" /> {origin.caveat}
          </p>
        )}
        <Chain origin={origin} />
      </div>
      {!over && <WaysOn origin={origin} />}
    </div>
  );
}

function Chain({ origin }: { origin: Origin }) {
  return (
    <div class="chain" role="group" aria-label="Chain">
      {origin.chain.map((link, at) => (
        <Fragment key={at}>
          <ChainLink link={link} />
          <Icon name="right" />
        </Fragment>
      ))}
      <b>{origin.reached}</b>
    </div>
  );
}

function ChainLink({ link: { op, phase, file, line } }: { link: ChainOp }) {
  const place = file && line ? { file, line } : null;
  return (
    <button
      type="button"
      title={`${phase}${place ? ` · ${placeText(place)}` : ""}`}
      disabled={!place}
      onClick={() => place && visit(place)}
    >
      {op}
      {line && <span class="muted">:{line}</span>}
    </button>
  );
}

function WaysOn({ origin }: { origin: Origin }) {
  return (
    <div class="ways-on">
      {origin.can_skip && (
        <Button
          title="Drop this update, and train on with clean weights until the next NaN. The toolbar's buttons drop it too."
          disabled={!canResume.value}
          onClick={() => run({ action: "until_nonfinite", skip_update: true })}
        >
          Skip update
        </Button>
      )}
      <Button
        title="Apply this update, and stop watching for NaN"
        disabled={!canResume.value}
        onClick={() => run({ action: "continue", let_through: true })}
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
    </div>
  );
}
