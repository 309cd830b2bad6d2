import type { Signal } from "@preact/signals";
import { clamp } from "../text/numbers";
import { drag } from "./drag";

const LEAST = 0.12;
const MOST = 0.42;
const KEY_PIXELS = 24;

interface Props {
  label: string;
  /** The pane's share of the tab's width. */
  share: Signal<number>;
  /** 1 if the pane is on the left, -1 if on the right. */
  direction: 1 | -1;
}

export function Splitter({ label, share, direction }: Props) {
  const start = share.value;
  const move = (pixels: number) => {
    share.value = clamp(start + (direction * pixels) / window.innerWidth, LEAST, MOST);
  };
  return (
    <div
      class="splitter"
      role="separator"
      tabIndex={0}
      aria-label={label}
      aria-orientation="vertical"
      aria-valuenow={Math.round(start * 100)}
      onPointerDown={(press) => {
        press.preventDefault();
        drag(press, move);
      }}
      onKeyDown={(event) => move({ ArrowLeft: -KEY_PIXELS, ArrowRight: KEY_PIXELS }[event.key] ?? 0)}
    />
  );
}
