import type { ComponentChildren, HTMLAttributes } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { useSize } from "./useSize";

const SPARE_ROWS = 6;

interface Props {
  count: number;
  rowHeight: number;
  row: (index: number) => ComponentChildren;
  /** A row to bring on screen, whenever `key` changes. */
  reveal?: { index: number; key: unknown; centred?: boolean } | null;
  attributes: HTMLAttributes<HTMLDivElement>;
}

/** Draws only the rows that are on screen. */
export function VirtualList({ count, rowHeight, row, reveal, attributes }: Props) {
  const scroller = useRef<HTMLDivElement>(null);
  const revealed = useRef<unknown>(null);
  const { height } = useSize(scroller);
  const [top, setTop] = useState(0);
  useLayoutEffect(() => {
    const element = scroller.current;
    if (!element || !height || !reveal || reveal.index < 0 || reveal.key === revealed.current) return;
    revealed.current = reveal.key;
    const start = reveal.index * rowHeight;
    const margin = reveal.centred ? Math.min(2 * rowHeight, height / 4) : 0;
    const above = start - margin < element.scrollTop;
    if (!above && start + rowHeight + margin <= element.scrollTop + element.clientHeight) return;
    const nearest = above ? start : start + rowHeight - element.clientHeight;
    element.scrollTop = reveal.centred ? start - (element.clientHeight - rowHeight) / 2 : nearest;
    setTop(element.scrollTop);
  });
  const first = Math.max(0, Math.floor(Math.min(top, count * rowHeight - height) / rowHeight) - SPARE_ROWS);
  const length = Math.min(count - first, Math.ceil(height / rowHeight) + 2 * SPARE_ROWS);
  return (
    <div
      {...attributes}
      ref={scroller}
      class={`virtual ${attributes.class ?? ""}`}
      style={{ "--row": `${rowHeight}px` }}
      onScroll={(event) => setTop(event.currentTarget.scrollTop)}
    >
      <div role="none" style={{ minHeight: `${count * rowHeight}px`, paddingTop: `${first * rowHeight}px` }}>
        {Array.from({ length }, (_, offset) => row(first + offset))}
      </div>
    </div>
  );
}
