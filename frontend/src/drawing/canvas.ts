import type { Size } from "../widgets/useSize";
import { type Mosaic, pooledToPixels, raster } from "./mosaic";

/** Clears the canvas, sizes it for the screen's density, and gives a pen that draws in CSS pixels. */
export function penFor(canvas: HTMLCanvasElement | null, size: Size): CanvasRenderingContext2D | null {
  // The pixels are computed here, so a canvas in main memory is cheaper than a GPU layer for each.
  const pen = canvas?.getContext("2d", { willReadFrequently: true });
  if (!canvas || !pen || size.width < 1 || size.height < 1) return null;
  const ratio = window.devicePixelRatio;
  const [width, height] = [Math.ceil(size.width * ratio), Math.ceil(size.height * ratio)];
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  pen.setTransform(ratio, 0, 0, ratio, 0, 0);
  pen.clearRect(0, 0, size.width + 1, size.height + 1);
  return pen;
}

// Live's sections are all of one size. A new bitmap for each, at every frame, keeps the garbage collector busy.
let scratch: ImageData | undefined;

/** Replaces all that the canvas holds, so it comes first. With `values`, cells smaller than pixels keep their peaks. */
export function drawCells(
  pen: CanvasRenderingContext2D,
  mosaic: Mosaic,
  colours: Uint32Array,
  values?: ArrayLike<number>,
): void {
  const ratio = window.devicePixelRatio;
  const [cells, shown] = values ? pooledToPixels(mosaic, colours, values, ratio) : [mosaic, colours];
  const { width, height } = pen.canvas;
  if (scratch?.width !== width || scratch.height !== height) scratch = new ImageData(width, height);
  raster(cells, shown, new Uint32Array(scratch.data.buffer).fill(0), width, ratio);
  pen.putImageData(scratch, 0, 0);
}

export const SMALL_FONT = "11px Roboto, system-ui, sans-serif";

/** The theme's colours, for what CSS cannot reach. */
export function inks(dark: boolean) {
  return dark
    ? { text: "#b4b4b4", grid: "#454545", lines: ["#ff9d3c", "#64b5f6", "#81c784", "#ce93d8"] as const }
    : { text: "#616161", grid: "#ebebeb", lines: ["#ef6c00", "#1976d2", "#388e3c", "#8e24aa"] as const };
}

/** Round whole numbers from `start` up to `stop`, at most `most` of them. */
export function ticks(start: number, stop: number, most: number): number[] {
  const least = Math.max(1, (stop - start) / Math.max(1, Math.floor(most)));
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
  const first = Math.ceil(start / step);
  return Array.from({ length: Math.max(0, Math.ceil(stop / step) - first) }, (_, at) => (first + at) * step);
}
