import type { Origin } from "../api/types";
import { savedParts } from "../state/savedStops";
import { pickProgram, program, ranks } from "../state/session";
import { Button } from "../widgets/Button";

const MOST_NAMED = 4;

/** For a fault that came from another rank, the ranks where it began. Each opens that rank's card. */
export function BornOn({ origin }: { origin: Origin }) {
  if (!origin.received) return null;
  const began = savedParts.value.length
    ? savedParts.value.filter((part) => part.has_origin)
    : ranks.value.filter((row) => program.value?.origin_ranks.includes(row.rank ?? -1));
  return (
    <>
      {began.slice(0, MOST_NAMED).map((row) => (
        <span key={row.id}>
          <Button kind="link" onClick={() => pickProgram(row.id)}>
            {origin.kind === "nonfinite" ? "born" : "began"} on rank {row.rank}
          </Button>
        </span>
      ))}
    </>
  );
}
