import { useState } from "preact/hooks";
import { get } from "../api/client";
import type { Mark, StepSpan, Timeline } from "../api/types";
import { run } from "../controls/actions";
import { remembered } from "../host/remembered";
import { canFindSpikes } from "../state/commands";
import { useFetched } from "../state/fetched";
import { aboutProgram, program } from "../state/session";
import { counted } from "../text/numbers";
import { Button } from "../widgets/Button";
import { Empty } from "../widgets/Empty";
import { Segments } from "../widgets/fields";
import { Plot } from "./Plot";
import { MEASURE_KEYS, spanNearest, spanOfStep } from "./plotting";

const EXTENTS = ["Whole run", "Latest steps"] as const;
const extent = remembered<(typeof EXTENTS)[number]>("timeline", "Whole run");
const MARK_WORDS: Record<Mark["kind"], string> = { stop: "Stop", skip: "Skip", finding: "Finding" };
const MOST_LISTED = 100;

export function TimelineView() {
  const { value: timeline, error } = useFetched(
    aboutProgram(
      "timeline",
      (shown) => `${shown.timeline_version}:${shown.finding_count}:${shown.last_stop?.id}`,
      (program) => get("timeline", { program }),
    ),
  );
  if (!timeline) return error ? <Empty title={error} /> : null;
  // A stop that an earlier release has saved has only its latest steps.
  const spans =
    extent.value === "Whole run" && timeline.spans.length ? timeline.spans : timeline.recent.map(spanOfStep);
  const [first, last] = [spans[0], spans.at(-1)];
  return first && last ? <Plots timeline={timeline} spans={spans} first={first} last={last} /> : <NothingChecked />;
}

function Plots({
  timeline,
  spans,
  first,
  last,
}: {
  timeline: Timeline;
  spans: StepSpan[];
  first: StepSpan;
  last: StepSpan;
}) {
  const [pointed, setPointed] = useState<number | null>(null);
  const marks = timeline.marks.filter((mark) => extent.value === "Whole run" || mark.step >= first.first_step);
  const start = Math.min(first.first_step, marks[0]?.step ?? Infinity);
  const end = Math.max(last.last_step, marks.at(-1)?.step ?? 0, start + 1);
  const across = (step: number) => (step - start) / (end - start);
  const shown = (pointed !== null && spanNearest(spans, pointed)) || last;
  return (
    <section class="run-timeline" aria-label="Timeline">
      <div class="bar">
        <Segments label="Extent" value={extent.value} options={EXTENTS} onChange={(to) => (extent.value = to)} />
        <b class="grow" role="status" aria-label="Steps shown">
          {shown.updates > 1 ? `steps ${shown.first_step} to ${shown.last_step}` : `step ${shown.first_step}`}
        </b>
        {canFindSpikes.value && !program.value?.until_nan && (
          <span class="muted">Steps are added only under Run until NaN or spike.</span>
        )}
      </div>
      {MEASURE_KEYS.map((measure) => (
        <Plot
          key={measure}
          measure={measure}
          spans={spans}
          marks={marks}
          across={across}
          shown={shown}
          onPoint={(share) => setPointed(share === null ? null : start + share * (end - start))}
        />
      ))}
      <div class="steps muted">
        <span>step {start}</span>
        <span>step {end}</span>
      </div>
      <Marks marks={marks} dropped={timeline.dropped_marks} onPoint={setPointed} />
    </section>
  );
}

function Marks(props: { marks: readonly Mark[]; dropped: number; onPoint: (step: number | null) => void }) {
  const listed = props.marks.slice(-MOST_LISTED).reverse();
  const more = props.marks.length - listed.length + props.dropped;
  return (
    <ul class="marks" aria-label="Stops, skips and findings" onPointerLeave={() => props.onPoint(null)}>
      {listed.map(({ step, kind, text }, at) => (
        <li key={at} class="clipped" title={text} onPointerEnter={() => props.onPoint(step)}>
          <b class={kind}>{MARK_WORDS[kind]}</b> <span class="muted">step {step}</span> {text}
        </li>
      ))}
      {more > 0 && <li class="muted">and {counted(more, "earlier mark")}</li>}
    </ul>
  );
}

function NothingChecked() {
  return (
    <Empty title="No update has been checked yet">
      <p>
        The loss, the gradient norm and the learning rate are read under Run until NaN or Run until spike, and with{" "}
        <code>--break-on</code>.
      </p>
      {canFindSpikes.value && !program.value?.until_spike && (
        <Button onClick={() => run({ action: "until_spike" })}>Watch for spikes</Button>
      )}
    </Empty>
  );
}
