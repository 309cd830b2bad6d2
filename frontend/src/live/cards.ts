import { LIVE_SECTIONS } from "../api/types";
import type { Box } from "../drawing/mosaic";
import { clamp } from "../text/numbers";
import type { Size } from "../widgets/useSize";
import type { CardSize } from "./choices";

const LEAST: Record<Exclude<CardSize, "full">, Size> = {
  small: { width: 190, height: 115 },
  medium: { width: 280, height: 150 },
  large: { width: 560, height: 320 },
};
/** An activation with its gradient beneath it is this many cards tall. */
const PAIR_HEIGHT = 1.7;
const MOST_INPUTS = 4;

/** One cell of the grid. */
export interface Slot {
  name: string;
  /** The gradient that is shown beneath it. */
  beneath?: string;
}

export interface Placed extends Box {
  name: string;
}

export interface CardLayout {
  /** These are on screen, in whole or in part. Gradients come last. */
  cards: Placed[];
  /** Of those, a recording has these. They are as many at any scroll position, so a sliver of a row is left out. */
  recorded: Placed[];
  totalHeight: number;
}

/** A row of as many of the inputs as there is room for. */
export function layOutInputs(inputs: readonly string[], size: CardSize, width: number): Placed[] {
  const shown = inputs.slice(0, Math.min(MOST_INPUTS, Math.floor(width / LEAST.small.width) || 1));
  const each = Math.floor(width / shown.length);
  const { height } = size === "large" || size === "full" ? LEAST.medium : LEAST.small;
  return shown.map((name, at) => ({ name, x: at * each, y: 0, width: each, height }));
}

/** Cells of one size, grown to fill the view if there are few of them. */
export function layOutCards(slots: readonly Slot[], size: CardSize, view: Size, scrolled: number): CardLayout {
  const hasPairs = slots.some((slot) => slot.beneath);
  const tall = hasPairs ? PAIR_HEIGHT : 1;
  const least = size === "full" ? view : { ...LEAST[size], height: Math.round(LEAST[size].height * tall) };
  const across = Math.max(1, Math.min(slots.length, Math.floor(view.width / least.width) || 1));
  const down = Math.ceil(slots.length / across);
  const width = Math.floor(view.width / across);
  const height = Math.max(2, least.height, Math.floor(Math.min(width * tall, view.height / Math.max(1, down))));
  const top = Math.max(0, Math.min(scrolled, down * height - view.height));
  const first = Math.floor(top / height) * across;
  const most = (LIVE_SECTIONS - MOST_INPUTS) / (hasPairs ? 2 : 1);
  const end = Math.min(first + most, Math.ceil((top + view.height) / height) * across);
  const half = Math.floor(height / 2);
  const [upper, lower]: [Placed[], Placed[]] = [[], []];
  slots.slice(first, end).forEach(({ name, beneath }, at) => {
    const [x, y] = [(at % across) * width, Math.floor((first + at) / across) * height];
    upper.push({ name, x, y, width, height: beneath ? half : height });
    if (beneath) lower.push({ name: beneath, x, y: y + half, width, height: height - half });
  });
  const cards = [...upper, ...lower];
  const span = Math.ceil(view.height / height) * height;
  const from = clamp(
    Math.round((top + (view.height - span) / 2) / height) * height,
    upper[0]?.y ?? 0,
    Math.max(0, down * height - span),
  );
  return { cards, recorded: cards.filter(({ y }) => y >= from && y < from + span), totalHeight: down * height };
}

/** The inputs with the grid's cards under them, as one page that does not scroll. */
export function asOnePage(inputs: readonly Placed[], cards: readonly Placed[]): Placed[] {
  const shift = (inputs[0]?.height ?? 0) - (cards[0]?.y ?? 0);
  return [...inputs, ...cards.map((card) => ({ ...card, y: card.y + shift }))];
}
