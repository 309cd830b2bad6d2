export interface Box {
  x: number;
  y: number;
  width: number;
  height: number;
}

/** Where the cells of a [tiles, rows, columns] array lie on screen. Sizes are in CSS pixels. */
export interface Mosaic {
  count: number;
  rows: number;
  columns: number;
  across: number;
  /** The first tile. */
  tile: Box;
  pitchX: number;
  pitchY: number;
}

export interface Cell {
  tile: number;
  row: number;
  column: number;
}

export interface Fitting {
  /** The width of the whole picture over its height, if its cells are merged unevenly. */
  aspect?: number;
  /** Whether cells are square. By default they are, unless that would leave the box mostly empty. */
  square?: boolean;
  /** Room above each tile for its label. */
  caption?: number;
}

const LEAST_COVER = 0.25;
const SAMPLE = 200;

/** The arrangement that makes the tiles largest. */
export function fitMosaic(shape: readonly number[], box: Box, fitting: Fitting = {}): Mosaic {
  const [count = 1, rows = 1, columns = 1] = shape;
  const { aspect = columns / rows, caption = 0 } = fitting;
  const gap = count === 1 ? 0 : count > 64 ? 1 : 3;
  let best = { across: 1, height: -1, roomX: 1, roomY: 1 };
  for (let across = 1; across <= count; across++) {
    const roomX = Math.max(1, (box.width + gap) / across - gap);
    const roomY = Math.max(1, (box.height + gap) / Math.ceil(count / across) - gap - caption);
    const height = Math.min(roomY, roomX / aspect);
    if (height > best.height) best = { across, height, roomX, roomY };
  }
  const square = fitting.square ?? best.height ** 2 * aspect >= LEAST_COVER * best.roomX * best.roomY;
  const width = Math.max(1, Math.floor(square ? best.height * aspect : best.roomX));
  const height = Math.max(1, Math.floor(square ? best.height : best.roomY));
  const spare = Math.max(0, box.width + gap - best.across * (width + gap));
  const tile = { x: box.x + Math.floor(spare / 2), y: box.y + caption, width, height };
  return { count, rows, columns, across: best.across, tile, pitchX: width + gap, pitchY: height + gap + caption };
}

export function tileBox({ tile, across, pitchX, pitchY }: Mosaic, number: number): Box {
  return { ...tile, x: tile.x + (number % across) * pitchX, y: tile.y + Math.floor(number / across) * pitchY };
}

export function cellBox(mosaic: Mosaic, { tile, row, column }: Cell): Box {
  const box = tileBox(mosaic, tile);
  const [width, height] = [box.width / mosaic.columns, box.height / mosaic.rows];
  return { x: box.x + column * width, y: box.y + row * height, width, height };
}

export function cellUnder(mosaic: Mosaic, x: number, y: number): Cell | null {
  const across = Math.floor((x - mosaic.tile.x) / mosaic.pitchX);
  const tile = Math.floor((y - mosaic.tile.y) / mosaic.pitchY) * mosaic.across + across;
  if (across < 0 || across >= mosaic.across || tile < 0 || tile >= mosaic.count) return null;
  const box = tileBox(mosaic, tile);
  const row = Math.floor(((y - box.y) / box.height) * mosaic.rows);
  const column = Math.floor(((x - box.x) / box.width) * mosaic.columns);
  return row < mosaic.rows && column < mosaic.columns ? { tile, row, column } : null;
}

export function offsetOf({ rows, columns }: Mosaic, { tile, row, column }: Cell): number {
  return (tile * rows + row) * columns + column;
}

export function cellOf({ rows, columns }: Mosaic, offset: number): Cell {
  const line = Math.floor(offset / columns);
  return { tile: Math.floor(line / rows), row: line % rows, column: offset % columns };
}

/** Gives each pixel that several cells share the colour of the one whose value is furthest from the usual. */
export function pooledToPixels(
  mosaic: Mosaic,
  colours: Uint32Array,
  values: ArrayLike<number>,
  ratio: number,
): [Mosaic, Uint32Array] {
  const rows = Math.min(mosaic.rows, Math.round(mosaic.tile.height * ratio));
  const columns = Math.min(mosaic.columns, Math.round(mosaic.tile.width * ratio));
  if (rows === mosaic.rows && columns === mosaic.columns) return [mosaic, colours];
  const usual = usualValue(values);
  const pooled = new Uint32Array(mosaic.count * rows * columns);
  const furthest = new Float32Array(pooled.length).fill(-1);
  for (let line = 0, at = 0; line < mosaic.count * mosaic.rows; line++) {
    const start = Math.floor((line * rows) / mosaic.rows) * columns;
    for (let column = 0; column < mosaic.columns; column++, at++) {
      const pixel = start + Math.floor((column * columns) / mosaic.columns);
      const distance = Number.isNaN(values[at]) ? Infinity : Math.abs((values[at] as number) - usual);
      if (distance <= (furthest[pixel] as number)) continue;
      furthest[pixel] = distance;
      pooled[pixel] = colours[at] as number;
    }
  }
  return [{ ...mosaic, rows, columns }, pooled];
}

/** About the median. */
function usualValue(values: ArrayLike<number>): number {
  const stride = Math.floor(values.length / SAMPLE) | 1;
  const sample = Float64Array.from(
    { length: Math.ceil(values.length / stride) },
    (_, at) => values[at * stride] as number,
  );
  const finite = sample.filter(Number.isFinite).sort();
  return finite[finite.length >> 1] ?? 0;
}

/** Writes each cell's colour into a bitmap that is `width` wide, and has `ratio` pixels to a CSS pixel. */
export function raster(mosaic: Mosaic, colours: Uint32Array, bitmap: Uint32Array, width: number, ratio: number): void {
  const wide = Math.round(mosaic.tile.width * ratio);
  const tall = Math.round(mosaic.tile.height * ratio);
  const { count, rows, columns } = mosaic;
  const columnAt = new Int32Array(wide);
  for (let x = 0; x < wide; x++) columnAt[x] = ((x + 0.5) * columns) / wide;
  for (let tile = 0; tile < count; tile++) {
    const box = tileBox(mosaic, tile);
    const left = Math.round(box.x * ratio);
    const inside = Math.min(wide, width - left) | 0;
    let target = (Math.round(box.y * ratio) * width + left) | 0;
    for (let y = 0, above = -1; y < tall; y++, target += width) {
      const source = (tile * rows + ((((y + 0.5) * rows) / tall) | 0)) * columns;
      if (source === above) bitmap.copyWithin(target, target - width, target - width + inside);
      else for (let x = 0; x < inside; x++) bitmap[target + x] = colours[source + (columnAt[x] as number)] as number;
      above = source;
    }
  }
}
