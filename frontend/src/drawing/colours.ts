import { COLOUR_MAPS, MARKS } from "../api/types";

export type MapName = keyof typeof COLOUR_MAPS;

export interface Scale {
  map: MapName;
  low: number;
  high: number;
}

/** Colours are 32-bit words in the byte order of a canvas's pixels. */
export function pixel(red: number, green: number, blue: number, alpha = 255): number {
  return ((alpha << 24) | (blue << 16) | (green << 8) | red) >>> 0;
}

export function isLight(colour: number): boolean {
  return 0.3 * (colour & 255) + 0.59 * ((colour >> 8) & 255) + 0.11 * ((colour >> 16) & 255) > 140;
}

const markPixel = ([red, green, blue]: readonly [number, number, number]) => pixel(red, green, blue);
const NAN = markPixel(MARKS.nan);
const POSITIVE_INF = markPixel(MARKS.pos_inf);
const NEGATIVE_INF = markPixel(MARKS.neg_inf);
const tables = new Map<MapName, Uint32Array>();

function tableOf(map: MapName): Uint32Array {
  const known = tables.get(map);
  if (known) return known;
  const stops = COLOUR_MAPS[map].split(" ").map((stop) => Number.parseInt(stop, 16));
  const table = Uint32Array.from({ length: 256 }, (_, level) => {
    const place = (level / 255) * (stops.length - 1);
    const below = Math.floor(place);
    const channel = (shift: number) => {
      const [from = 0, to = from] = stops.slice(below, below + 2).map((stop) => (stop >> shift) & 255);
      return Math.round(from + (to - from) * (place - below));
    };
    return pixel(channel(16), channel(8), channel(0));
  });
  tables.set(map, table);
  return table;
}

export function gradientOf(map: MapName): string {
  return `linear-gradient(to right, #${COLOUR_MAPS[map].replaceAll(" ", ", #")})`;
}

export function finiteRange(arrays: readonly ArrayLike<number>[]): [number, number] {
  let low = Number.POSITIVE_INFINITY;
  let high = Number.NEGATIVE_INFINITY;
  for (const values of arrays) {
    for (let at = 0; at < values.length; at++) {
      const value = values[at] as number;
      if ((value >= low && value <= high) || !Number.isFinite(value)) continue;
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  return low <= high ? [low, high] : [0, 0];
}

/** With `centred`, data of both signs gets the signed map, with zero in its middle. */
export function scaleFor([low, high]: readonly [number, number], map: MapName, centred: boolean): Scale {
  const reach = Math.max(-low, high);
  return centred && low < 0 && high > 0 ? { map: "signed", low: -reach, high: reach } : { map, low, high };
}

function markOf(value: number): number {
  return Number.isNaN(value) ? NAN : value > 0 ? POSITIVE_INF : NEGATIVE_INF;
}

export function colourAll(values: ArrayLike<number>, { map, low, high }: Scale): Uint32Array {
  const table = tableOf(map);
  const colours = new Uint32Array(values.length);
  // Halving first keeps the widest range finite.
  const [start, perHalf] = [low / 2, 255 / (high / 2 - low / 2 || 1)];
  for (let at = 0; at < values.length; at++) {
    const value = values[at] as number;
    const level = (value * 0.5 - start) * perHalf + 0.5;
    if (level >= 0 && level < 256) colours[at] = table[level | 0] as number;
    else colours[at] = Number.isFinite(value) ? (table[level > 0 ? 255 : 0] as number) : markOf(value);
  }
  return colours;
}

export interface Photograph {
  colours: Uint32Array;
  /** Each pixel's channels added up: not finite where any of them is not. */
  sums: Float64Array;
}

/** `values` holds 1, 3 or 4 planes, one after the other, in which `low` is black and `high` is full. */
export function photograph(values: ArrayLike<number>, channels: number, low: number, high: number): Photograph {
  const size = values.length / channels;
  const colours = new Uint32Array(size);
  const sums = new Float64Array(size);
  const levels = new Uint8ClampedArray(colours.buffer).fill(255);
  for (let at = 0; at < size; at++) {
    let sum = 0;
    for (let channel = 0; channel < Math.max(3, channels); channel++) {
      const value = values[(channel % channels) * size + at] as number;
      levels[at * 4 + channel] = ((value - low) / (high - low || 1)) * 255;
      sum += value;
    }
    sums[at] = sum;
    if (!Number.isFinite(sum)) colours[at] = markOf(sum);
  }
  return { colours, sums };
}
