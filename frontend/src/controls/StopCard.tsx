import type { Stop } from "../api/types";
import { placeOf, showStop } from "../state/selection";
import { program } from "../state/session";
import { Button } from "../widgets/Button";
import { OriginCard } from "./OriginCard";
import { PlaceLink } from "./PlaceLink";

/** The reason for the last stop. It stays, dimmed, after the program has moved on. */
export function StopCard() {
  const shown = program.value;
  if (!shown?.capabilities.can_pause) return null;
  const stop = shown.last_stop;
  const alarming = stop?.reason === "nonfinite" || stop?.reason === "condition";
  return (
    <section class={`stop-card ${shown.stop ? "" : "over"} ${alarming ? "alarming" : ""}`} aria-label="Stop">
      {stop?.origin ? (
        <OriginCard stop={stop} origin={stop.origin} over={!shown.stop} />
      ) : stop ? (
        <PlainStop stop={stop} over={!shown.stop} />
      ) : (
        <div class="stop-line">No stop yet. Set a breakpoint, press Pause, or press Run until NaN.</div>
      )}
    </section>
  );
}

function PlainStop({ stop, over }: { stop: Stop; over: boolean }) {
  const place = placeOf(stop);
  return (
    <div class="stop-line">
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
