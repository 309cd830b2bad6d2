import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import type { HealthReply, HealthRow } from "../api/types";
import { drawCells, penFor } from "../drawing/canvas";
import { colourAll, type Scale } from "../drawing/colours";
import { ColourBar } from "../drawing/legends";
import { drawMarks } from "../drawing/marks";
import { cellUnder, fitMosaic } from "../drawing/mosaic";
import { select, selected } from "../state/selection";
import { brief } from "../text/numbers";
import { Name } from "../widgets/Name";
import { hideTooltip, showTooltip } from "../widgets/Tooltip";
import { useSize } from "../widgets/useSize";
import { VirtualList } from "../widgets/VirtualList";
import { levelOf, MEASURES, type Measure, scaleOf, valueOfLevel, valueText } from "./measures";

/** Layers down, and in each of the four measures, steps across. */
export function Heatmaps({ health: { rows, steps, findings } }: { health: HealthReply }) {
  const columns = useMemo(() => MEASURES.map((measure) => ({ measure, scale: scaleOf(measure, rows) })), [rows]);
  const layers = useMemo(() => rows.map((each) => each.layer), [rows]);
  const row = (index: number) => {
    const shown = rows[index] as HealthRow;
    const { layer } = shown;
    const isWithin = (name: string) => name.startsWith(layer) && /^([./]\D[^./]*)?$/.test(name.slice(layer.length));
    return (
      <div key={layer} class="health-row" role="listitem" aria-label={layer} aria-current={layer === selected.value}>
        <button
          type="button"
          class={`clipped ${findings.some((finding) => isWithin(finding.tensor)) ? "problem" : ""}`}
          aria-label={layer}
          onClick={() => select(layer)}
        >
          <Name name={layer} peers={layers} />
        </button>
        {columns.map(({ measure, scale }) => (
          <Strip key={measure.key} row={shown} measure={measure} scale={scale} steps={steps} />
        ))}
      </div>
    );
  };
  return (
    <>
      <div class="health-row health-head">
        <span class="muted">
          steps {steps[0]} to {steps.at(-1)}
        </span>
        {columns.map(({ measure, scale }) => (
          <div key={measure.key} title={measure.meaning}>
            <b class="clipped">{measure.title}</b>
            <ColourBar
              scale={scale}
              textOf={(end) => valueText(measure, Number(valueOfLevel(measure, end).toPrecision(1)))}
            />
          </div>
        ))}
      </div>
      <VirtualList
        count={rows.length}
        rowHeight={rows.length > 8 ? 24 : 36}
        row={row}
        attributes={{ role: "list", "aria-label": "Layers", class: "health-rows" }}
      />
    </>
  );
}

function Strip({ row, measure, scale, steps }: { row: HealthRow; measure: Measure; scale: Scale; steps: number[] }) {
  const holder = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const size = useSize(holder);
  const series = row[measure.key];
  // JSON has no NaN, so a gap in a step that was not finite is one, if the layer has this measure at all.
  const applies = measure.key === "activation_scale" || series.some((value) => value !== null);
  const values = series.map((value, at) =>
    row.nonfinite[at] && applies && (value === null || measure.key === "activation_scale") ? Number.NaN : value,
  );
  const mosaic = fitMosaic([1, 1, values.length], { x: 0, y: 0, ...size }, { square: false });
  useLayoutEffect(() => {
    const pen = penFor(canvas.current, size);
    if (!pen) return;
    const levels = values.map((value) => (value === null ? 0 : levelOf(measure, value)));
    const colours = colourAll(levels, scale).map((colour, at) => (values[at] === null ? 0 : colour));
    drawCells(pen, mosaic, colours);
    drawMarks(pen, mosaic, levels);
  });
  useLayoutEffect(() => hideTooltip, []);
  const onPointerMove = (event: PointerEvent) => {
    const at = cellUnder(mosaic, event.offsetX, event.offsetY)?.column ?? -1;
    const value = values[at] ?? null;
    const text = value !== null && Number.isNaN(value) ? "NaN or Inf" : brief(value);
    showTooltip(event, value === null ? null : `${row.layer}, step ${steps[at]}\n${measure.title}: ${text}`);
  };
  const latest = values.at(-1) ?? null;
  const text = latest === null ? "–" : Number.isNaN(latest) ? "NaN" : valueText(measure, latest);
  return (
    <div class="strip" role="img" aria-label={`${measure.title}: ${text}`}>
      <div ref={holder} class="canvas-holder">
        <canvas ref={canvas} onPointerMove={onPointerMove} onPointerLeave={hideTooltip} />
      </div>
      <span>{text}</span>
    </div>
  );
}
