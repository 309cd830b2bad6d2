import type { Cells } from "../api/cells";
import type { Section } from "../api/types";
import { drawCells } from "../drawing/canvas";
import { colourAll, photograph, type Scale } from "../drawing/colours";
import { drawMarks } from "../drawing/marks";
import { fitMosaic, type Mosaic } from "../drawing/mosaic";
import type { Size } from "../widgets/useSize";

const BAR_LEVELS = 64;

export function mosaicFor({ style, extent }: Section, { shape }: Cells, size: Size): Mosaic {
  const [count = 1, rows = 1, columns = 1] = shape;
  const box = { x: 0, y: 0, ...size };
  if (style === "bars") return fitMosaic(shape, box, { square: false });
  const aspect = (extent[2] ?? 1) / (extent[1] ?? 1);
  // An image or a feature map keeps its proportions, however wide its card is.
  const isImageLike = style === "tiles" && Math.max(aspect, 1 / aspect) <= 2;
  return style === "rgb"
    ? fitMosaic([1, rows, columns], box, { aspect, square: true })
    : fitMosaic([count, rows, columns], box, isImageLike ? { aspect, square: true } : { aspect });
}

export function drawSection(
  pen: CanvasRenderingContext2D,
  section: Section,
  cells: Cells,
  mosaic: Mosaic,
  scale: Scale,
) {
  if (section.style === "rgb") {
    const { colours, sums } = photograph(cells.numbers, cells.shape[0] ?? 1, 0, 255);
    drawCells(pen, mosaic, colours, sums);
    drawMarks(pen, mosaic, sums);
    return;
  }
  const colours = colourAll(cells.numbers, scale);
  if (section.style === "bars") {
    const columns = Math.min(mosaic.columns, mosaic.tile.width);
    drawCells(pen, { ...mosaic, rows: BAR_LEVELS, columns }, bars(cells.numbers, colours, scale, columns));
  } else drawCells(pen, mosaic, colours, cells.numbers);
  drawMarks(pen, mosaic, cells.numbers);
}

/**
 * A [levels, columns] picture in which each bar runs from zero to its value, and NaN and Inf fill their column.
 * Where there are more values than columns, neighbours share one, so that no spike is lost.
 */
export function bars(values: ArrayLike<number>, colours: Uint32Array, scale: Scale, columns: number): Uint32Array {
  const [low, high] = [Math.min(scale.low, 0), Math.max(scale.high, 0)];
  const levelOf = (value: number) => Math.round(((high - value) / (high - low || 1)) * (BAR_LEVELS - 1));
  const zero = levelOf(0);
  const picture = new Uint32Array(BAR_LEVELS * columns);
  colours.forEach((colour, at) => {
    const value = values[at] as number;
    const column = Math.floor((at * columns) / colours.length);
    const top = Number.isFinite(value) ? Math.min(zero, levelOf(value)) : 0;
    const bottom = Number.isFinite(value) ? Math.max(zero, levelOf(value)) : BAR_LEVELS - 1;
    for (let level = top; level <= bottom; level++) picture[level * columns + column] = colour;
  });
  return picture;
}
