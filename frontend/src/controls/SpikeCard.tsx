import type { Origin, ProgramState, SpikeFacts, Stop } from "../api/types";
import { tensorsByName } from "../state/catalog";
import { openFromStop, placeOf, showStop } from "../state/selection";
import { Button } from "../widgets/Button";
import { BornOn } from "./BornOn";
import { GuiltyExample } from "./GuiltyExample";
import { Outcome, WaysOn } from "./OriginCard";
import { PlaceLink } from "./PlaceLink";

interface Props {
  stop: Stop;
  origin: Origin;
  spike: SpikeFacts;
  shown: ProgramState;
}

/** How far the run has left its course, whether the data or the weights are to blame, and what went first. */
export function SpikeCard({ stop, origin, spike, shown }: Props) {
  const place = placeOf(stop);
  const examples = origin.examples;
  const namesExamples = examples && (examples.worst_first.length > 0 || spike.blame !== "weights");
  return (
    <div class="origin">
      <div class="grow">
        <div class="stop-line">
          <strong>{stop.text}</strong>
          <span>step {stop.step}</span>
          {stop.program_step !== null && <span>program step {stop.program_step}</span>}
          {origin.rank !== null && <span>rank {origin.rank}</span>}
          <BornOn origin={origin} />
          {place && <PlaceLink place={place} onClick={() => showStop(stop)} />}
          <Outcome origin={origin} shown={shown} />
        </div>
        <p>
          {origin.cause} <b>{spike.verdict}</b> {namesExamples && examples.text}
        </p>
        {spike.layers && (
          <p>
            {spike.layers}{" "}
            {tensorsByName.value.has(spike.tensor) && (
              <Button kind="link" label={`Show ${spike.tensor}`} onClick={() => openFromStop(spike.tensor)}>
                Show it
              </Button>
            )}
          </p>
        )}
        {spike.updates && <p>{spike.updates}</p>}
        {origin.remedy && (
          <p>
            <b>Remedy:</b> {origin.remedy}
          </p>
        )}
      </div>
      {examples && <GuiltyExample key={stop.id} stop={stop} examples={examples} />}
      {shown.status === "paused" && <WaysOn origin={origin} />}
    </div>
  );
}
