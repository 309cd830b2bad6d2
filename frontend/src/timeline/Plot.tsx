import { useRef } from "preact/hooks";
import type { Levels, Mark, StepSpan } from "../api/types";
import { brief, briefAmong } from "../text/numbers";
import { useSize } from "../widgets/useSize";
import { axisFor, MEASURES, type Measure, stretches } from "./plotting";

const INSET_PIXELS = 4;

interface Props {
  measure: Measure;
  spans: readonly StepSpan[];
  marks: readonly Mark[];
  /** Gives 0 for the first step on screen and 1 for the last. */
  across: (step: number) => number;
  /** Its numbers stand in the heading. */
  shown: StepSpan;
  onPoint: (share: number | null) => void;
}

/** One measure over the steps: a line through each span's mean, in a band from its lowest value to its peak. */
export function Plot({ measure, spans, marks, across, shown, onPoint }: Props) {
  const holder = useRef<HTMLDivElement>(null);
  const { width, height } = useSize(holder);
  const levels = spans.flatMap((span) => span[measure] ?? []);
  const axis = levels.length ? axisFor(levels) : null;
  const middle = (span: StepSpan) => (span.first_step + span.last_step) / 2;
  const point = (step: number, value: number) =>
    `${across(step) * width},${height - INSET_PIXELS - (axis?.share(value) ?? 0) * (height - 2 * INSET_PIXELS)}`;
  const points = (run: StepSpan[], key: "low" | "mean" | "high") =>
    run.map((span) => point(middle(span), (span[measure] as Levels)[key])).join(" ");
  const rule = (step: number, kind: string) => (
    <line key={`${kind}${step}`} class={kind} x1={across(step) * width} x2={across(step) * width} y2={height} />
  );
  const text = briefAmong(axis ? [axis.low, axis.high] : []);
  const range = axis ? `from ${text(axis.low)} to ${text(axis.high)}` : "not known";
  return (
    <figure class="plot" aria-label={`${MEASURES[measure]}: ${range}`}>
      <figcaption>
        <b>{MEASURES[measure]}</b> <span>{axis ? levelsText(shown[measure]) : "not known in this program"}</span>
        {axis?.isLogarithmic && <span class="muted">logarithmic</span>}
      </figcaption>
      <div class="ends muted">
        {axis && <span>{text(axis.high)}</span>}
        {axis && axis.low < axis.high && <span>{text(axis.low)}</span>}
      </div>
      <div
        ref={holder}
        class="area"
        onPointerMove={(event) => onPoint(event.offsetX / width)}
        onPointerLeave={() => onPoint(null)}
      >
        <svg width={width} height={height} aria-hidden="true">
          {marks.map((mark) => rule(mark.step, mark.kind))}
          {stretches(spans, measure).map((run) => (
            <g key={run[0]?.first_step}>
              <polygon points={`${points(run, "high")} ${points(run.toReversed(), "low")}`} />
              <polyline points={points(run.length > 1 ? run : [...run, ...run], "mean")} />
            </g>
          ))}
          {rule(middle(shown), "pointer")}
        </svg>
      </div>
    </figure>
  );
}

function levelsText(levels: Levels | null): string {
  if (!levels || levels.low === levels.high) return brief(levels?.mean ?? null);
  return `mean ${brief(levels.mean)}, peak ${brief(levels.high)} at step ${levels.peak_step}`;
}
