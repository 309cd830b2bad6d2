import { useEffect, useMemo, useState } from "preact/hooks";
import type { ProgramState } from "../api/types";
import { isConnected } from "../state/following";
import { outage, program, programRow } from "../state/session";
import { duration } from "../text/numbers";
import { armedText, planText, positionNotes, rankText } from "./wording";

// A stock client is between runs for an instant at every step. Only a longer silence is worth telling.
const QUIET_SECONDS = 1;

export function Status() {
  const [shown, row] = [program.value, programRow.value];
  const silence = useSilence(shown);
  if (!shown) return null;
  const quiet = shown.status === "between_runs" && silence >= QUIET_SECONDS;
  const status = shown.status === "between_runs" && !quiet ? "running" : shown.status;
  const notes = [
    quiet && `last seen ${duration(silence)} ago`,
    isConnected(shown) && !shown.stop && planText(shown),
    shown.stop && shown.until_nan && `watching for ${armedText(shown)}`,
  ].filter(Boolean);
  return (
    <div class="status grow clipped" role="status" aria-label="Status">
      <i class={`light ${outage.value ? "unknown" : status}`} />
      <b>{outage.value ? "unknown" : rankText({ status, waits_for_ranks: row?.waits_for_ranks ?? [] })}</b> · step{" "}
      {shown.step}
      {positionNotes(shown).map((note) => ` · ${note}`)}
      <span class="muted">{notes.map((note) => ` · ${note}`)}</span>
    </div>
  );
}

/** The seconds since the program was last heard from, counted on between replies. */
function useSilence(shown: ProgramState | null): number {
  const [, tick] = useState(0);
  const seenAt = useMemo(() => Date.now() - (shown?.seconds_since_seen ?? 0) * 1000, [shown]);
  const counting = shown?.status === "between_runs";
  useEffect(() => {
    if (!counting) return;
    const timer = setInterval(() => tick(Date.now()), 500);
    return () => clearInterval(timer);
  }, [counting]);
  return (Date.now() - seenAt) / 1000;
}
