import type { Stop } from "../api/types";
import { placeOf, showStop } from "../state/selection";
import { hasStops, program } from "../state/session";
import { Button } from "../widgets/Button";
import { ExceptionCard } from "./ExceptionCard";
import { OriginCard } from "./OriginCard";
import { PlaceLink } from "./PlaceLink";
import { SaveButton, SaveProgress } from "./Saving";
import { SpikeCard } from "./SpikeCard";

/** The reason for the last stop. It stays, dimmed, after the program has moved on. */
export function StopCard() {
  const shown = program.value;
  if (!shown || !hasStops.value) return null;
  const stop = shown.last_stop;
  const alarming = !!stop?.origin || stop?.reason === "nonfinite" || stop?.reason === "condition";
  // A fault that the program did not wait at has not been seen yet, so it is not dimmed.
  const over = !shown.stop && shown.has_waited;
  return (
    <section class={`stop-card ${over ? "over" : ""} ${alarming ? "alarming" : ""}`} aria-label="Stop">
      {stop?.origin?.kind === "exception" ? (
        <ExceptionCard stop={stop} origin={stop.origin} />
      ) : stop?.origin?.spike ? (
        <SpikeCard stop={stop} origin={stop.origin} spike={stop.origin.spike} shown={shown} />
      ) : stop?.origin ? (
        <OriginCard stop={stop} origin={stop.origin} shown={shown} />
      ) : stop ? (
        <div class="plain-stop">
          <PlainStop stop={stop} over={over} />
          <SaveButton kind="link" />
        </div>
      ) : (
        <div class="stop-line">No stop yet. Set a breakpoint, press Pause, or press Run until NaN.</div>
      )}
      <SaveProgress />
    </section>
  );
}

function PlainStop({ stop, over }: { stop: Stop; over: boolean }) {
  const place = placeOf(stop);
  return (
    <div class="stop-line grow">
      <strong class="clipped" title={stop.text}>
        {stop.text}
      </strong>
      {!stop.text.includes(`step ${stop.step}`) && <span>step {stop.step}</span>}
      {stop.batch !== null && !stop.text.includes("evaluation batch") && <span>evaluation batch {stop.batch}</span>}
      {stop.program_step !== null && <span>program step {stop.program_step}</span>}
      {place && <PlaceLink place={place} onClick={() => showStop(stop)} />}
      {!place && stop.tensor && (
        <Button kind="link" onClick={() => showStop(stop)}>
          show
        </Button>
      )}
      {over && <span>last stop</span>}
    </div>
  );
}
