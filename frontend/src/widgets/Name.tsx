import { useMemo, useRef } from "preact/hooks";
import { shorten } from "../text/names";
import { useSize } from "./useSize";

let ruler: CanvasRenderingContext2D | null = null;

/** Says whether a text is at most this many pixels wide in a CSS font. */
export function fitsIn(width: number, font: string): (text: string) => boolean {
  return (text) => {
    ruler ??= document.createElement("canvas").getContext("2d");
    if (!ruler) return true;
    ruler.font = font;
    return ruler.measureText(text).width <= width - 1;
  };
}

/** A name that takes the room it is given. If that is too little, it is cut where it differs least from its peers. */
export function Name({ name, peers, title = name }: { name: string; peers: readonly string[]; title?: string }) {
  const holder = useRef<HTMLSpanElement>(null);
  const { width } = useSize(holder);
  const label = useMemo(() => {
    if (!holder.current || !width) return name;
    const { fontWeight, fontSize, fontFamily } = getComputedStyle(holder.current);
    return shorten(name, peers, fitsIn(width, `${fontWeight} ${fontSize} ${fontFamily}`));
  }, [name, peers, width]);
  return (
    <span ref={holder} class="cut-name clipped" title={title} data-name={name}>
      <bdi>{label}</bdi>
    </span>
  );
}
