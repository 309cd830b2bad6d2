import { LIVE_SECTIONS } from "../api/types";
import type { Size } from "../widgets/useSize";
import type { CardSize } from "./choices";

const LEAST: Record<Exclude<CardSize, "full">, Size> = {
  small: { width: 190, height: 115 },
  medium: { width: 280, height: 150 },
  large: { width: 560, height: 320 },
};

export interface CardLayout extends Size {
  across: number;
  totalHeight: number;
  /** The cards from `first` up to `end` are on screen. */
  first: number;
  end: number;
}

/** Cards of one size, grown to fill the view if there are few of them. */
export function layOutCards(count: number, size: CardSize, view: Size, scrolled: number): CardLayout {
  const least = size === "full" ? view : LEAST[size];
  const across = Math.max(1, Math.min(count, Math.floor(view.width / least.width) || 1));
  const down = Math.ceil(count / across);
  const width = Math.floor(view.width / across);
  const height = Math.max(1, least.height, Math.min(width, Math.floor(view.height / Math.max(1, down))));
  const top = Math.max(0, Math.min(scrolled, down * height - view.height));
  const first = Math.floor(top / height) * across;
  const end = Math.min(count, first + LIVE_SECTIONS, Math.ceil((top + view.height) / height) * across);
  return { across, width, height, totalHeight: down * height, first, end };
}
