import type { Span } from "../api/types";
import { drawCells, SMALL_FONT, ticks } from "../drawing/canvas";
import { colourAll, finiteRange, isLight, photograph, pixel, type Scale, scaleFor } from "../drawing/colours";
import { drawMarks } from "../drawing/marks";
import { type Box, type Cell, cellBox, cellOf, fitMosaic, type Mosaic, tileBox } from "../drawing/mosaic";
import { brief } from "../text/numbers";
import type { Size } from "../widgets/useSize";
import { lengthOf } from "./ranges";
import type { Windowed } from "./scene";

/** The least cell that has its number written in it. */
export const READABLE: Size = { width: 62, height: 18 };
const CAPTION_PIXELS = 13;
const UNCHANGED = pixel(128, 128, 128, 56);

export interface Colouring {
  shape: number[];
  colours: Uint32Array;
  /** Where these are not finite, marks are drawn. */
  values: ArrayLike<number>;
  scale: Scale | null;
  /** Whether the colours are those of the change from the previous value. */
  ofChange: boolean;
}

export function colourHeatmap({ cells, change }: Windowed): Colouring {
  const values = change ?? cells.numbers;
  const scale = scaleFor(finiteRange([values]), "viridis", true);
  const colours = colourAll(values, scale).map((colour, at) => (change?.[at] === 0 ? UNCHANGED : colour));
  return { shape: cells.shape, colours, values, scale, ofChange: !!change };
}

/** Levels from 0 to 1 or from 0 to 255 are taken as they are. Any other range is stretched to fit. */
export function colourImage({ cells }: Windowed): Colouring {
  const [channels = 1, rows = 1, columns = 1] = cells.shape;
  const [least, most] = finiteRange([cells.numbers]);
  const [low, high] = least < 0 || most > 255 ? [least, most] : [0, most <= 1 ? 1 : most > 16 ? 255 : most];
  const { colours, sums } = photograph(cells.numbers, channels, low, high);
  return { shape: [1, rows, columns], colours, values: sums, scale: { map: "grey", low, high }, ofChange: false };
}

export function layOut({ window }: Windowed, { shape }: Colouring, size: Size, square: boolean | undefined): Mosaic {
  const [rows, columns] = [window.rows, window.columns].map((span) => (span ? lengthOf(span) : 1)) as [number, number];
  const tiled = (shape[0] ?? 1) > 1;
  const left = tiled || !window.rows ? 8 : 14 + 6.5 * String(window.rows.stop).length;
  const top = tiled ? 2 : 18;
  const height = Math.min(size.height - top - 2, rows * 96 * (shape[0] ?? 1));
  const box = { x: Math.round(left), y: top, width: size.width - left - 12, height };
  return fitMosaic(shape, box, { aspect: columns / rows, square, caption: tiled ? CAPTION_PIXELS : 0 });
}

export function drawHeatmap(
  pen: CanvasRenderingContext2D,
  windowed: Windowed,
  colouring: Colouring,
  mosaic: Mosaic,
  options: { ink: string; numbered: boolean; tileNoun: string; cursor: Cell | null },
): void {
  drawCells(pen, mosaic, colouring.colours);
  pen.font = SMALL_FONT;
  pen.textBaseline = "middle";
  pen.fillStyle = options.ink;
  if (mosaic.count > 1) drawCaptions(pen, mosaic, windowed.window.tiles?.start ?? 0, options.tileNoun);
  else drawAxes(pen, mosaic.tile, windowed.window.rows, windowed.window.columns);
  const { width, height } = cellBox(mosaic, { tile: 0, row: 0, column: 0 });
  const readable = width >= READABLE.width && height >= READABLE.height && Math.max(...windowed.strides) === 1;
  if (readable && options.numbered) drawNumbers(pen, mosaic, windowed, colouring, options.ink);
  else drawMarks(pen, mosaic, colouring.values);
  if (options.cursor) outline(pen, cellBox(mosaic, options.cursor));
}

function drawCaptions(pen: CanvasRenderingContext2D, mosaic: Mosaic, first: number, noun: string): void {
  pen.textAlign = "left";
  for (let tile = 0; tile < mosaic.count; tile++) {
    const { x, y, width } = tileBox(mosaic, tile);
    pen.fillText(`${noun}${first + tile}`, x, y - CAPTION_PIXELS / 2, width);
  }
}

function drawAxes(pen: CanvasRenderingContext2D, box: Box, rows?: Span | null, columns?: Span | null): void {
  const share = (span: Span, tick: number) => (tick + 0.5 - span.start) / lengthOf(span);
  if (rows) {
    pen.textAlign = "right";
    for (const tick of ticks(rows.start, rows.stop, box.height / 20)) {
      pen.fillText(String(tick), box.x - 5, box.y + share(rows, tick) * box.height);
    }
  }
  if (columns) {
    pen.textAlign = "center";
    for (const tick of ticks(columns.start, columns.stop, box.width / (18 + 7 * String(columns.stop).length))) {
      pen.fillText(String(tick), box.x + share(columns, tick) * box.width, box.y - 8);
    }
  }
}

function drawNumbers(
  pen: CanvasRenderingContext2D,
  mosaic: Mosaic,
  { cells, change }: Windowed,
  { colours, values, ofChange }: Colouring,
  ink: string,
): void {
  pen.textAlign = "center";
  colours.forEach((colour, at) => {
    const { x, y, width, height } = cellBox(mosaic, cellOf(mosaic, at));
    pen.fillStyle = change?.[at] === 0 ? ink : isLight(colour) ? "#000" : "#fff";
    pen.fillText(ofChange ? brief(values[at] as number) : cells.brief(at), x + width / 2, y + height / 2, width - 4);
  });
}

/** Black inside white shows on any colour. */
function outline(pen: CanvasRenderingContext2D, { x, y, width, height }: Box): void {
  const [wide, tall] = [Math.max(width, 11), Math.max(height, 11)];
  for (const [colour, thickness] of [
    ["#fff", 4],
    ["#000", 2],
  ] as const) {
    pen.strokeStyle = colour;
    pen.lineWidth = thickness;
    pen.strokeRect(x + (width - wide) / 2, y + (height - tall) / 2, wide, tall);
  }
}
