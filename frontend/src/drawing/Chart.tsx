import { useLayoutEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { dark } from "../host/frame";
import { briefAmong } from "../text/numbers";
import { useSize } from "../widgets/useSize";
import { inks, SMALL_FONT } from "./canvas";
import { drawMark, type Mark } from "./marks";

const LEGEND_PIXELS = 26;
const AXIS_PIXELS = 58;
const DIGIT_PIXELS = 6.5;
const MARK_PIXELS = 11;
// uPlot looks for round ticks by repeated addition, which never ends near the largest float.
const LARGEST = 1e300;

export interface Series {
  label: string;
  values: ArrayLike<number | null>;
}

interface Props {
  label: string;
  xLabel: string;
  x: readonly number[];
  /** What the legend says of the x at a position, in place of its number. */
  xText?: (position: number) => string;
  /** What stands at a whole x, in place of its number. */
  tickText?: (x: number) => string;
  series: readonly Series[];
  bars?: boolean;
  marks?: readonly { x: number; mark: Mark }[];
  /** An x to draw a line at. */
  pointer?: number;
  onPick?: (position: number) => void;
  onZoom?: (low: number, high: number) => void;
}

/** The room that an upright axis needs for these labels. */
export function axisWidth(labels: readonly string[]): number {
  return Math.max(AXIS_PIXELS, ...labels.map((each) => Math.ceil(each.length * DIGIT_PIXELS) + 10));
}

export function Chart(props: Props) {
  const holder = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot | null>(null);
  const latest = useRef(props);
  latest.current = props;
  const { width, height } = useSize(holder);
  const isDark = dark.value;
  const labels = props.series.map((each) => each.label).join("\n");

  useLayoutEffect(() => {
    if (!holder.current || !width || !labels) return;
    const size = { width, height: Math.max(60, height - LEGEND_PIXELS) };
    const made = new uPlot(
      { ...optionsFor(() => latest.current, isDark), ...size },
      dataOf(latest.current),
      holder.current,
    );
    made.over.addEventListener("click", () => {
      if (typeof made.cursor.idx === "number") latest.current.onPick?.(made.cursor.idx);
    });
    plot.current = made;
    return () => {
      plot.current = null;
      made.destroy();
    };
  }, [width, height, isDark, labels]);
  useLayoutEffect(() => plot.current?.setData(dataOf(props)));

  return <div ref={holder} class="chart" role="img" aria-label={props.label} />;
}

function dataOf({ x, series }: Props): uPlot.AlignedData {
  const drawable = (value: number | null) =>
    value === null || !Number.isFinite(value) ? null : Math.max(-LARGEST, Math.min(LARGEST, value));
  return [[...x], ...series.map((each) => Array.from(each.values, drawable))];
}

function optionsFor(props: () => Props, isDark: boolean): Omit<uPlot.Options, "width" | "height"> {
  const { series, xLabel, bars, onZoom } = props();
  const ink = inks(isDark);
  const axis = { stroke: ink.text, font: SMALL_FONT, grid: { stroke: ink.grid, width: 1 }, ticks: { show: false } };
  const values = (_: uPlot, splits: number[]) => splits.map(briefAmong(splits));
  const whole = (_: uPlot, splits: number[]) =>
    splits.map((split) => (Number.isInteger(split) ? (props().tickText?.(split) ?? split) : ""));
  const value: uPlot.Series.Value = ({ data }, number, place, at) => {
    const others = place ? data.slice(1).map((each) => each[at ?? 0]) : [];
    const near = [number, data[place]?.[(at ?? 0) - 1], data[place]?.[(at ?? 0) + 1], ...others];
    return Number.isSafeInteger(number) ? String(number) : briefAmong(near, 6)(number);
  };
  const xValue: uPlot.Series.Value = (plot, number, place, at) =>
    (at !== null && props().xText?.(at)) || value(plot, number, place, at);
  const space: uPlot.Axis.Space = (_, __, min, max) =>
    axisWidth([min, max].map((x) => props().tickText?.(Math.round(x)) ?? briefAmong([min, max])(x))) + 6;
  const padded: uPlot.Range.Function = (_, low, high) => {
    const margin = (high - low) / (bars ? Math.min(60, 1.5 * props().x.length - 1) : 60) || Math.abs(low) / 2 || 1;
    return [low - margin, high + margin];
  };
  return {
    padding: [10, 16, 0, 0],
    scales: { x: { time: false, range: padded }, y: bars ? { range: (_, __, most) => [0, most * 1.05 || 1] } : {} },
    axes: [
      { ...axis, size: 24, space, values: bars ? values : whole },
      { ...axis, size: (_, labels) => axisWidth(labels ?? []), values },
    ],
    cursor: { y: false, drag: { x: !!onZoom, y: false, setScale: false } },
    series: [
      { label: xLabel, value: xValue },
      ...series.map(({ label }, at) => {
        const stroke = ink.lines[at % ink.lines.length];
        const columns = {
          fill: stroke,
          width: 0,
          paths: uPlot.paths.bars?.({ size: [0.9, 40] }),
          points: { show: false },
        };
        return { label, value, stroke, width: 1.5, ...(bars ? columns : {}) };
      }),
    ],
    hooks: {
      draw: [(plot) => annotate(plot, props(), ink.text)],
      setSelect: [
        (plot) => {
          const { left, width } = plot.select;
          plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
          if (width > 4) props().onZoom?.(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
        },
      ],
    },
  };
}

function annotate(plot: uPlot, { marks = [], pointer }: Props, ink: string): void {
  const { top, height } = plot.bbox;
  if (pointer !== undefined) {
    plot.ctx.fillStyle = ink;
    plot.ctx.fillRect(plot.valToPos(pointer, "x", true), top, uPlot.pxRatio, height);
  }
  const size = MARK_PIXELS * uPlot.pxRatio;
  const levels = { pos_inf: top + size / 2, nan: top + height / 2, neg_inf: top + height - size / 2 };
  const free = { pos_inf: 0, nan: 0, neg_inf: 0 };
  for (const { x, mark } of marks) {
    const at = plot.valToPos(x, "x", true);
    if (at < free[mark]) continue;
    drawMark(plot.ctx, mark, at, levels[mark], size);
    free[mark] = at + size;
  }
}
