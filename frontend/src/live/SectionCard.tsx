import { computed } from "@preact/signals";
import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import type { Cells } from "../api/cells";
import type { Section } from "../api/types";
import { penFor } from "../drawing/canvas";
import type { Scale } from "../drawing/colours";
import { ColourBar, MarkCounts } from "../drawing/legends";
import { type Box, cellUnder, type Mosaic, offsetOf } from "../drawing/mosaic";
import { dark } from "../host/frame";
import { tensors, tensorsByName } from "../state/catalog";
import { brief, briefAmong } from "../text/numbers";
import { shapeText } from "../text/tensors";
import { Name } from "../widgets/Name";
import { hideTooltip, showTooltip } from "../widgets/Tooltip";
import { useSize } from "../widgets/useSize";
import { describeHistory, drawHistory } from "./historyDrawing";
import { drawSection, mosaicFor } from "./sectionDrawing";
import { containersOf } from "./sources";

const POOLED =
  "Too large to draw in full. Each cell is a block's peak: a NaN or Inf, or else its most unusual element.";
const POOLED_MEASURE =
  "Too large to draw in full. Each cell follows a block's lowest and highest values, and shows the larger result.";

export const tensorNames = computed(() => tensors.value.map((row) => row.name));
const containers = computed(() => containersOf(tensors.value));

/** A section, ready to draw. */
export interface Painted {
  section: Section;
  cells: Cells | null;
  scale: Scale;
}

interface Props {
  name: string;
  /** Without a place of its own, the card fills its parent. */
  box?: Box;
  isBeneath?: boolean;
  painted: Painted | undefined;
  /** At high frame rates, the range and the colour bar are of this section, which is a little behind. */
  captioned?: Painted | undefined;
  /** What to say until there is a picture. */
  waiting?: string;
  onOpen?: () => void;
  onMenu?: (event: MouseEvent) => void;
}

export function SectionCard({ name, box, isBeneath, painted, captioned, waiting, onOpen, onMenu }: Props) {
  const holder = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const pointer = useRef<{ event: PointerEvent; x: number; y: number } | null>(null);
  const size = useSize(holder);
  const { section, cells, scale } = painted ?? {};
  const curve = section?.history.length ? section : null;
  const mosaic = section && cells && mosaicFor(section, cells, size);
  const tell = () => {
    const at = pointer.current;
    if (at && curve) showTooltip(at.event, describeHistory(curve, size.width, at.x));
    else if (at) showTooltip(at.event, mosaic ? describe(section, cells, mosaic, at.x, at.y) : null);
  };
  useLayoutEffect(() => {
    const pen = penFor(canvas.current, size);
    if (pen && curve) drawHistory(pen, curve, size, dark.value);
    else if (pen && mosaic && scale) drawSection(pen, section, cells, mosaic, scale);
    tell();
  }, [painted, size, dark.value]);
  useLayoutEffect(() => hideTooltip, []);

  const footer = useMemo(
    () => <Footer painted={captioned ?? painted} isBehind={!!captioned} />,
    [captioned ?? painted, !!captioned],
  );
  const also = containers.value.get(name);
  const place = box && { left: `${box.x}px`, top: `${box.y}px`, width: `${box.width}px`, height: `${box.height}px` };
  return (
    <section class={`card ${isBeneath ? "beneath" : ""}`} style={place} aria-label={name} onContextMenu={onMenu}>
      <header>
        <Name name={name} peers={tensorNames.value} title={also ? `${name}\nThe same as ${also.join(", ")}` : name} />
        {section?.summary && <MarkCounts summary={section.summary} />}
      </header>
      <Subtitle section={section} />
      <div
        ref={holder}
        class={`canvas-holder ${cells && !curve ? section?.style : ""}`}
        onPointerMove={(event) => {
          pointer.current = { event, x: event.offsetX, y: event.offsetY };
          tell();
        }}
        onPointerLeave={() => {
          pointer.current = null;
          hideTooltip();
        }}
      >
        {onOpen ? (
          <button type="button" aria-label={`Open ${name} in the viewer`} onClick={onOpen}>
            <canvas ref={canvas} />
          </button>
        ) : (
          <canvas ref={canvas} />
        )}
      </div>
      {!cells && <p class={section ? "caveat" : "muted"}>{section ? section.note : waiting}</p>}
      {footer}
    </section>
  );
}

/** It says which part of the tensor the picture is of, and from when. */
function Subtitle({ section }: { section: Section | undefined }) {
  const { shape = [], shows, measure, older, strides = [] } = section ?? {};
  const what = [shows, measure].filter(Boolean).join(" · ");
  return (
    <div class="subtitle">
      <span class="shape clipped">{shape.length > 0 && shapeText(shape, ",")}</span>
      <span class="clipped" title={what}>
        {what}
      </span>
      <span class="grow" />
      {older && (
        <span class="tag older" title={`This value is from ${older}`}>
          from {older}
        </span>
      )}
      {strides.some((stride) => stride > 1) && (
        <span class="tag" title={measure ? POOLED_MEASURE : POOLED}>
          pooled
        </span>
      )}
    </div>
  );
}

function captionOf({ summary, measure, history, steps }: Section): string[] {
  if (history.length) {
    const since = history.length > 1 ? [`, drawn from step ${steps[0]}`] : [];
    return [`${brief(history.at(-1) ?? null)} at step ${steps.at(-1)}`, ...since];
  }
  if (!summary || summary.mean === null) return [];
  const text = briefAmong([summary.min, summary.max], 3);
  const range = `${text(summary.min)} to ${text(summary.max)}`;
  return [measure ? `${measure.split(" ")[0]} ${range}` : range, `, mean ${text(summary.mean)}`];
}

function Footer({ painted, isBehind }: { painted: Painted | undefined; isBehind: boolean }) {
  const parts = painted ? captionOf(painted.section) : [];
  if (isBehind && parts.length && !painted?.section.history.length)
    parts[0] = `step ${painted?.section.moment.step}: ${parts[0]}`;
  return (
    <footer>
      <span class="whole-parts" title={parts.join("")}>
        {parts.map((part, at) => (
          <span key={at}>{part}</span>
        ))}
      </span>
      {painted?.cells && painted.section.style !== "rgb" && !painted.section.history.length && (
        <ColourBar scale={painted.scale} digits={2} />
      )}
    </footer>
  );
}

function describe(section: Section, cells: Cells, mosaic: Mosaic, x: number, y: number): string | null {
  const cell = cellUnder(mosaic, x, y);
  if (!cell) return null;
  const { name, style, strides, extent, measure, is_transposed } = section;
  const [tile, row, column] = [cell.tile, cell.row, cell.column].map((at, axis) => {
    const stride = strides[axis] ?? 1;
    const last = Math.min((at + 1) * stride, extent[axis] ?? 1) - 1;
    return last > at * stride ? `${at * stride}–${last}` : `${last}`;
  });
  const at = offsetOf(mosaic, cell);
  const text = style === "rgb" ? pixelText(section, cells, at) : cells.exact(at);
  const isBlock = `${tile}${row}${column}`.includes("–");
  const value = isBlock ? `: ${measure ? `${measure},` : "peak"} ${text}` : ` = ${text}`;
  if (tensorsByName.value.get(name)?.kind === "attention") return `head ${tile}, query ${row}, key ${column}${value}`;
  const place = style === "bars" ? [column] : is_transposed ? [column, row] : [row, column];
  return `${style === "tiles" ? `tile ${tile} ` : ""}[${place.join(", ")}]${value}`;
}

/** A frame's picture has been scaled to 0..255, and this gives back the program's own numbers, without the alpha. */
function pixelText({ levels: [black = 0, white = 255] }: Section, { shape, numbers }: Cells, at: number): string {
  const [channels = 1, rows = 1, columns = 1] = shape;
  return Array.from({ length: Math.min(3, channels) }, (_, channel) => {
    const level = numbers[at + channel * rows * columns] as number;
    const value = black + (level / 255) * (white - black);
    // Scaling there and back leaves a zero as a rounding error.
    return brief(Math.abs(value) < (white - black) * 1e-6 ? 0 : value);
  }).join(", ");
}
