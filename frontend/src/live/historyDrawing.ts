import type { Section } from "../api/types";
import { inks, SMALL_FONT } from "../drawing/canvas";
import { finiteRange } from "../drawing/colours";
import { drawMark } from "../drawing/marks";
import { brief, briefAmong } from "../text/numbers";
import type { Size } from "../widgets/useSize";

const AXIS_PIXELS = 50;
const MARGIN = 6;
const MARK_PIXELS = 11;

/** Where each point lies across the card: by its step, or evenly where several share one, as in evaluation. */
export function placesOf(steps: readonly number[], width: number): number[] {
  const rises = steps.every((step, at) => !at || step > (steps[at - 1] as number));
  const along = steps.map((step, at) => (rises ? step - (steps[0] as number) : at));
  const span = along.at(-1);
  return along.map((each) => AXIS_PIXELS + (span ? each / span : 1) * (width - AXIS_PIXELS - MARGIN));
}

/** A single number's curve over the frames, which ends in a dot at the present one. */
export function drawHistory(pen: CanvasRenderingContext2D, { history, steps }: Section, size: Size, dark: boolean) {
  const ink = inks(dark);
  const [low, high] = finiteRange([history]);
  const heightOf = (value: number) =>
    MARGIN + (high > low ? (high - value) / (high - low) : 0.5) * (size.height - 2 * MARGIN);
  Object.assign(pen, { font: SMALL_FONT, textAlign: "right", textBaseline: "middle" });
  for (const level of history.some(Number.isFinite) ? new Set([low, high]) : []) {
    pen.fillStyle = ink.grid;
    pen.fillRect(AXIS_PIXELS, Math.round(heightOf(level)), size.width, 1);
    pen.fillStyle = ink.text;
    pen.fillText(briefAmong([low, high], 3)(level), AXIS_PIXELS - 4, heightOf(level), AXIS_PIXELS - 4);
  }
  const places = placesOf(steps, size.width);
  const curve = new Path2D();
  history.forEach((value, at) => {
    const x = places[at] as number;
    if (!Number.isFinite(value))
      drawMark(pen, Number.isNaN(value) ? "nan" : value > 0 ? "pos_inf" : "neg_inf", x, size.height / 2, MARK_PIXELS);
    else if (Number.isFinite(history[at - 1])) curve.lineTo(x, heightOf(value));
    else curve.moveTo(x, heightOf(value));
  });
  Object.assign(pen, { strokeStyle: ink.lines[0], fillStyle: ink.lines[0], lineWidth: 1.5, lineJoin: "round" });
  pen.stroke(curve);
  pen.beginPath();
  pen.arc(places.at(-1) as number, heightOf(history.at(-1) as number), 3, 0, 2 * Math.PI);
  pen.fill();
}

/** The point nearest to the pointer. */
export function describeHistory({ history, steps }: Section, width: number, x: number): string {
  const distances = placesOf(steps, width).map((place) => Math.abs(place - x));
  const at = distances.indexOf(Math.min(...distances));
  return `step ${steps[at]}: ${brief(history[at] ?? null, 6)}`;
}
