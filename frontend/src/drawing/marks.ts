import { MARKS } from "../api/types";
import { cellBox, cellOf, type Mosaic } from "./mosaic";

export type Mark = keyof typeof MARKS;

export const MARK_NAMES: Record<Mark, string> = { nan: "NaN", pos_inf: "+Inf", neg_inf: "-Inf" };
export const MARK_ORDER: readonly Mark[] = ["nan", "pos_inf", "neg_inf"];
/** In a square from -5 to 5: a cross, and arrowheads up and down. */
export const MARK_PATHS: Record<Mark, string> = {
  nan: "M-2.5-2.5l5 5M2.5-2.5l-5 5",
  pos_inf: "M-3 2L0-2.5 3 2",
  neg_inf: "M-3-2L0 2.5 3-2",
};

const LEAST_PIXELS = 9;
const MOST_PIXELS = 16;

export function markFor(value: number): Mark | null {
  return Number.isFinite(value) ? null : Number.isNaN(value) ? "nan" : value > 0 ? "pos_inf" : "neg_inf";
}

export const markColour = (mark: Mark) => `rgb(${MARKS[mark].join(" ")})`;
export const markInk = (mark: Mark) => (mark === "neg_inf" ? "#000" : "#fff");

export function drawMark(pen: CanvasRenderingContext2D, mark: Mark, x: number, y: number, size: number): void {
  pen.save();
  pen.translate(x, y);
  pen.scale(size / 10, size / 10);
  pen.fillStyle = markColour(mark);
  pen.fillRect(-5, -5, 10, 10);
  pen.strokeStyle = markInk(mark);
  pen.lineWidth = 1.4;
  pen.stroke(new Path2D(MARK_PATHS[mark]));
  pen.restore();
}

/** A mark is never too small to see, however small its cell. Where marks would overlap, a NaN's is drawn. */
export function drawMarks(pen: CanvasRenderingContext2D, mosaic: Mosaic, values: ArrayLike<number>): void {
  const spots = new Map<number, { mark: Mark; x: number; y: number }>();
  for (let at = 0; at < values.length; at++) {
    if (Number.isFinite(values[at])) continue;
    const mark = markFor(values[at] as number) as Mark;
    const box = cellBox(mosaic, cellOf(mosaic, at));
    const [x, y] = [box.x + box.width / 2, box.y + box.height / 2];
    const spot = Math.floor(y / LEAST_PIXELS) * 2 ** 16 + Math.floor(x / LEAST_PIXELS);
    const taken = spots.get(spot);
    if (!taken || (mark === "nan" && taken.mark !== "nan")) spots.set(spot, { mark, x, y });
  }
  const cell = Math.min(mosaic.tile.width / mosaic.columns, mosaic.tile.height / mosaic.rows);
  const size = Math.max(LEAST_PIXELS, Math.min(cell, MOST_PIXELS));
  for (const { mark, x, y } of spots.values()) drawMark(pen, mark, x, y, size);
}
