import { useLayoutEffect, useRef } from "preact/hooks";
import { post } from "../api/client";
import type { SampleRow } from "../api/types";
import { axisWidth, Chart } from "../drawing/Chart";
import { drawCells, inks, penFor, SMALL_FONT } from "../drawing/canvas";
import { colourAll, finiteRange } from "../drawing/colours";
import { MARK_ORDER } from "../drawing/marks";
import { cellBox, cellUnder, fitMosaic } from "../drawing/mosaic";
import { dark } from "../host/frame";
import { useFetched } from "../state/fetched";
import { isSaved } from "../state/session";
import { briefAmong, count } from "../text/numbers";
import { deviation, spreadText } from "../text/tensors";
import { Empty } from "../widgets/Empty";
import { hideTooltip, showTooltip } from "../widgets/Tooltip";
import { useSize } from "../widgets/useSize";
import { placesOf, stackSketches } from "./distributions";

const LEVELS = 48;

interface Props {
  history: readonly SampleRow[];
  position: number;
  onPosition: (position: number) => void;
}

/** The statistics of a slice are computed from the values that are still kept. */
export function History({ subject, slicing, ...props }: Props & { subject: string; slicing: string }) {
  const samples = props.history.map((sample) => sample.id);
  const load = async () => {
    const { summaries } = await post("slice_history", { samples, slicing });
    return new Map(samples.map((id, at) => [id, summaries[at] ?? null]));
  };
  const sliced = useFetched(slicing ? { subject: subject + slicing, version: String(samples), load } : null);
  if (!slicing || isSaved.value || samples.length < 2) return <Statistics {...props} />;
  const history = props.history.map((sample) => ({ ...sample, summary: sliced.value?.get(sample.id) ?? null }));
  const missing = history.filter((sample) => !sample.summary).length;
  return (
    <>
      <Statistics {...props} history={history} />
      {!sliced.busy && missing > 0 && (
        <p class="bar caveat">
          {sliced.error ?? `${count(missing)} of the values are left out: they were not kept, or lack this slice.`}
        </p>
      )}
    </>
  );
}

/** Drawn from the summaries, which outlive the values. */
function Statistics({ history, position, onPosition }: Props) {
  if (isSaved.value) {
    return (
      <Empty title="A saved stop has one value of each tensor">
        <p>About has the losses, gradient norms and learning rates that led up to it.</p>
      </Empty>
    );
  }
  if (history.length < 2) {
    return (
      <Empty title="Only one value so far">
        <p>Each stop adds one. To get one at every step, right-click the tensor and choose Record without pausing.</p>
      </Empty>
    );
  }
  const { x, bySteps } = placesOf(history.map((sample) => sample.step));
  const of = (measure: "min" | "max" | "mean") => ({
    label: measure,
    values: history.map(({ summary }) => summary?.[measure] ?? null),
  });
  const spread = { label: "std", values: history.map(({ summary }) => summary && deviation(summary)) };
  const single = history.every((sample) => (sample.summary?.size ?? 1) === 1);
  const marks = history.flatMap(({ summary }, at) =>
    MARK_ORDER.filter((mark) => summary?.[mark]).map((mark) => ({ x: x[at] as number, mark })),
  );
  return (
    <figure aria-label="Value">
      <Chart
        label="Statistics over steps"
        xLabel="step"
        xText={(at) => history[at]?.when.replace("step ", "") ?? ""}
        tickText={bySteps ? undefined : (number) => history[number - 1]?.when ?? ""}
        x={x}
        series={single ? [{ ...of("mean"), label: "value" }] : [of("mean"), of("max"), of("min"), spread]}
        marks={marks}
        pointer={x[position]}
        onPick={onPosition}
      />
      {!single && <Distributions history={history} position={position} onPosition={onPosition} />}
    </figure>
  );
}

function Distributions({ history, position, onPosition }: Props) {
  const holder = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const size = useSize(holder);
  const summaries = history.map((sample) => sample.summary);
  const [low, high] = finiteRange([summaries.flatMap((each) => [each?.min ?? Number.NaN, each?.max ?? Number.NaN])]);
  const [lowest = "", highest = ""] = [low, high].map(briefAmong([low, high], 3));
  const left = axisWidth([lowest, highest]);
  const box = { x: left, y: 18, width: size.width - left - 16, height: size.height - 36 };
  const mosaic = fitMosaic([1, LEVELS, history.length], box, { square: false });
  const ink = inks(dark.value).text;
  useLayoutEffect(() => {
    const pen = penFor(canvas.current, size);
    if (!pen) return;
    const density = stackSketches(summaries, low, high, LEVELS).map(Math.sqrt);
    drawCells(pen, mosaic, colourAll(density, { map: "magma", low: 0, high: 1 }));
    const [right, bottom] = [box.x + box.width, box.y + box.height];
    const write = (text: string, x: number, y: number, textAlign: CanvasTextAlign) =>
      Object.assign(pen, { font: SMALL_FONT, fillStyle: ink, textAlign }).fillText(text, x, y);
    write("Histograms over time: brighter holds more elements", box.x, 12, "left");
    write(highest, box.x - 5, box.y + 9, "right");
    write(lowest, box.x - 5, bottom, "right");
    write(history[0]?.when ?? "", box.x, bottom + 14, "left");
    write(history.at(-1)?.when ?? "", right, bottom + 14, "right");
    const chosen = cellBox(mosaic, { tile: 0, row: 0, column: position });
    pen.fillRect(chosen.x, bottom + 1, Math.max(2, chosen.width), 2);
  });
  useLayoutEffect(() => hideTooltip, []);
  const columnUnder = (event: MouseEvent) => cellUnder(mosaic, event.offsetX, event.offsetY)?.column ?? -1;
  const onPointerMove = (event: PointerEvent) => {
    const sample = history[columnUnder(event)];
    showTooltip(event, sample?.summary ? `${sample.when}: ${spreadText(sample.summary)}` : null);
  };
  return (
    <div ref={holder} class="canvas-holder distributions">
      <canvas
        ref={canvas}
        role="img"
        aria-label="Histograms over time"
        onPointerMove={onPointerMove}
        onPointerLeave={hideTooltip}
        onPointerDown={(event) => columnUnder(event) >= 0 && onPosition(columnUnder(event))}
      />
    </div>
  );
}
