import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import type { Cells } from "../api/cells";
import type { Section } from "../api/types";
import { penFor } from "../drawing/canvas";
import type { Scale } from "../drawing/colours";
import { ColourBar, MarkCounts } from "../drawing/legends";
import { cellUnder, type Mosaic, offsetOf } from "../drawing/mosaic";
import { tensorsByName } from "../state/catalog";
import { brief } from "../text/numbers";
import { shapeText } from "../text/tensors";
import { hideTooltip, showTooltip } from "../widgets/Tooltip";
import { useSize } from "../widgets/useSize";
import { drawSection, mosaicFor } from "./sectionDrawing";

/** A section, ready to draw. */
export interface Painted {
  section: Section;
  cells: Cells | null;
  scale: Scale;
}

interface Props {
  name: string;
  painted: Painted | undefined;
  /** The section that the range and the colour bar are of. At high frame rates it is a little behind. */
  captioned: Painted | undefined;
  /** What to say until there is a picture. */
  waiting: string;
  onOpen: () => void;
  onMenu: (event: MouseEvent) => void;
}

export function SectionCard({ name, painted, captioned, waiting, onOpen, onMenu }: Props) {
  const holder = useRef<HTMLButtonElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const pointer = useRef<{ event: PointerEvent; x: number; y: number } | null>(null);
  const size = useSize(holder);
  const { section, cells, scale } = painted ?? {};
  const mosaic = section && cells && mosaicFor(section, cells, size);
  const tell = () => {
    const at = pointer.current;
    if (at) showTooltip(at.event, mosaic ? describe(section, cells, mosaic, at.x, at.y) : null);
  };
  useLayoutEffect(() => {
    const pen = penFor(canvas.current, size);
    if (pen && mosaic && scale) drawSection(pen, section, cells, mosaic, scale);
    tell();
  }, [painted, size]);
  useLayoutEffect(() => hideTooltip, []);

  const footer = useMemo(() => <Footer painted={captioned} />, [captioned]);
  const summary = section?.summary;
  const sampled = section?.strides.some((stride) => stride > 1);
  return (
    <section class="card" aria-label={name} onContextMenu={onMenu}>
      <header>
        <b class="clipped" title={name}>
          {name}
        </b>
        <span class="muted clipped">{section && shapeText(section.shape, ",")}</span>
        <span class="grow" />
        {section?.older && (
          <span class="tag older clipped" title={`This value is from ${section.older}`}>
            from {section.older}
          </span>
        )}
        {summary && <MarkCounts summary={summary} />}
        {sampled && (
          <span
            class="tag"
            title="Too large to draw in full, so every nth element is shown. No NaN or Inf is left out."
          >
            sampled
          </span>
        )}
      </header>
      <button
        ref={holder}
        type="button"
        class={`canvas-holder ${section?.style ?? ""}`}
        aria-label={`Open ${name} in the viewer`}
        onClick={onOpen}
        onPointerMove={(event) => {
          pointer.current = { event, x: event.offsetX, y: event.offsetY };
          tell();
        }}
        onPointerLeave={() => {
          pointer.current = null;
          hideTooltip();
        }}
      >
        <canvas ref={canvas} />
      </button>
      {!cells && <p class={section ? "caveat" : "muted"}>{section ? section.note : waiting}</p>}
      {footer}
    </section>
  );
}

function Footer({ painted }: { painted: Painted | undefined }) {
  const { min = null, max = null, mean = null } = painted?.section.summary ?? {};
  const spread = mean === null ? "" : `${brief(min, 3)} to ${brief(max, 3)}, mean ${brief(mean, 3)}`;
  return (
    <footer>
      <span class="grow clipped" title={spread}>
        {spread}
      </span>
      {painted?.cells && painted.section.style !== "rgb" && (
        <ColourBar scale={painted.scale} textOf={(end) => brief(end, 2)} />
      )}
    </footer>
  );
}

function describe(
  { name, style, strides }: Section,
  cells: Cells,
  mosaic: Mosaic,
  x: number,
  y: number,
): string | null {
  const cell = cellUnder(mosaic, x, y);
  if (!cell) return null;
  const [tile, row, column] = [cell.tile, cell.row, cell.column].map((at, axis) => at * (strides[axis] ?? 1));
  const planes = style === "rgb" ? (cells.shape[0] ?? 1) : 1;
  const at = offsetOf(mosaic, cell);
  const values = Array.from({ length: planes }, (_, plane) => cells.exact(at + plane * mosaic.rows * mosaic.columns));
  const place = style === "bars" ? `[${column}]` : `[${row}, ${column}]`;
  if (tensorsByName.value.get(name)?.kind === "attention")
    return `head ${tile}, query ${row}, key ${column} = ${values.join(", ")}`;
  return `${style === "tiles" ? `tile ${tile} ` : ""}${place} = ${values.join(", ")}`;
}
