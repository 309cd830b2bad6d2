import type { RunKeyRow } from "../api/types";
import { isSaved, onlyShowsLive, program } from "../state/session";
import { count } from "../text/numbers";
import { Panel } from "../widgets/Panel";

/** Each distinct `Session.run` call, and how often it ran. */
export function RunKeys() {
  const shown = program.value;
  if (!shown?.run_keys.length || onlyShowsLive.value || isSaved.value) return null;
  return (
    <Panel title="Runs" badge={shown.run_keys.length} startsOpen={!shown.capabilities.has_layers}>
      <ul class="run-keys">
        {shown.run_keys.map((key) => (
          <RunKey key={`${key.feeds}|${key.fetches}|${key.targets}`} row={key} />
        ))}
      </ul>
    </Panel>
  );
}

function RunKey({ row: { feeds, fetches, targets, current, count: runs } }: { row: RunKeyRow }) {
  const results = [fetches, targets].filter(Boolean).join(",").replaceAll(",", ", ");
  return (
    <li
      aria-current={current}
      title={`feeds: ${feeds || "none"}\nfetches: ${fetches || "none"}\ntargets: ${targets || "none"}`}
    >
      <span class="grow clipped">
        {results}
        {feeds && <span class="muted"> ← {feeds.replaceAll(",", ", ")}</span>}
      </span>
      <span>×{count(runs)}</span>
    </li>
  );
}
