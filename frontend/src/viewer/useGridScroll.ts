import type { RefObject } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { clamp } from "../text/numbers";

// Browsers cap an element's size, so on a very long axis one pixel of scrolling passes several elements.
const MOST_PIXELS = 4_000_000;

export interface GridScroll {
  first: number;
  /** How far the scroller must be able to move. */
  travel: number;
  onScroll: () => void;
  reveal: (position: number) => void;
  /** Takes over the wheel where the browser's own scrolling would skip cells. */
  onWheel: (event: WheelEvent, pixels: number) => void;
}

/** Scrolls one axis of a grid by whole cells, of which `fitting` are on screen. */
export function useGridScroll(
  scroller: RefObject<HTMLElement | null>,
  side: "scrollTop" | "scrollLeft",
  size: number,
  fitting: number,
  cellPixels: number,
): GridScroll {
  const [wanted, setWanted] = useState(0);
  const placed = useRef(0);
  const last = Math.max(0, size - fitting);
  const travel = Math.min(last * cellPixels, MOST_PIXELS);
  const first = Math.min(wanted, last);
  const onScroll = () => {
    const pixels = scroller.current?.[side] ?? 0;
    // The echo of `moveTo`, which knows the position better than the pixels do.
    if (pixels === placed.current) return;
    placed.current = pixels;
    setWanted(travel ? Math.round((pixels / travel) * last) : 0);
  };
  const moveTo = (position: number) => {
    if (!scroller.current) return;
    const next = clamp(position, 0, last);
    scroller.current[side] = last ? (next / last) * travel : 0;
    placed.current = scroller.current[side];
    setWanted(next);
  };
  // A pane that changes its size has the browser move the scroller, which must not pass for the user's scrolling.
  useLayoutEffect(() => moveTo(first), [travel, last]);
  const reveal = (position: number) => {
    if (position >= first && position < first + fitting) return;
    const nearest = position < first ? position : position - fitting + 1;
    moveTo(Math.abs(nearest - first) > 1 ? position - Math.floor(fitting / 2) : nearest);
  };
  const onWheel = (event: WheelEvent, pixels: number) => {
    if (travel < MOST_PIXELS || !pixels) return;
    event.preventDefault();
    moveTo(first + Math.sign(pixels) * Math.ceil(Math.abs(pixels) / cellPixels));
  };
  return { first, travel, onScroll, reveal, onWheel };
}
