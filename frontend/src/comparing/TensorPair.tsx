import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { unpack } from "../api/cells";
import type { ComparedPicture, ComparedTensors, Excerpt, Side } from "../api/types";
import { drawCells, penFor } from "../drawing/canvas";
import { colourAll, finiteRange, type Scale, scaleFor } from "../drawing/colours";
import { ColourBar } from "../drawing/legends";
import { drawMarks } from "../drawing/marks";
import { cellUnder, fitMosaic, offsetOf } from "../drawing/mosaic";
import { Code } from "../source/Code";
import { highlight } from "../source/highlight";
import { brief, exact } from "../text/numbers";
import { placeText } from "../text/places";
import { capitalised } from "../text/sentences";
import { hideTooltip, showTooltip } from "../widgets/Tooltip";
import { useSize } from "../widgets/useSize";

/** One tensor of both runs and their difference, above the line that computed it in each. */
export function TensorPair({ pair, isExplained }: { pair: ComparedTensors; isExplained: boolean }) {
  const { a, b, picture_a, picture_b, difference } = pair;
  const [shared, apart] = useMemo(() => {
    const rangeOf = (...pictures: (ComparedPicture | null)[]) =>
      finiteRange(pictures.flatMap((each) => (each ? [unpack(each.values).numbers] : [])));
    const reach = Math.max(...rangeOf(difference).map(Math.abs));
    const signed: Scale = { map: "signed", low: -reach || -1, high: reach || 1 };
    return [scaleFor(rangeOf(picture_a, picture_b), "viridis", true), signed];
  }, [picture_a, picture_b, difference]);
  return (
    <section class="tensor-pair" aria-label="Chosen tensor">
      <p>
        <b>{capitalised(pair.place)}.</b> {isExplained || pair.facts.join(" ")}
      </p>
      <div class="pictures">
        <Picture title="A" side={a} picture={picture_a} scale={shared} />
        <Picture title="B" side={b} picture={picture_b} scale={shared} />
        <Picture title="B − A" picture={difference} scale={apart} />
      </div>
      {pair.note && <p class="muted">{pair.note}</p>}
      <div class="excerpts">
        <Sources run="A" side={a} />
        <Sources run="B" side={b} />
      </div>
    </section>
  );
}

function indexText(place: number, shape: readonly number[]): string {
  const strides = shape.map((_, axis) => shape.slice(axis + 1).reduce((product, size) => product * size, 1));
  return `[${shape.map((size, axis) => Math.floor(place / (strides[axis] ?? 1)) % size).join(", ")}]`;
}

interface PictureProps {
  title: string;
  side?: Side;
  picture: ComparedPicture | null;
  scale: Scale;
}

function Picture({ title, side, picture, scale }: PictureProps) {
  const holder = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const size = useSize(holder);
  const values = useMemo(() => (picture ? unpack(picture.values).numbers : []), [picture]);
  const mosaic = fitMosaic([1, ...(picture?.values.shape ?? [])], { x: 0, y: 0, ...size }, { square: false });
  useLayoutEffect(() => {
    const pen = penFor(canvas.current, size);
    if (!pen) return;
    drawCells(pen, mosaic, colourAll(values, scale), values);
    drawMarks(pen, mosaic, values);
  });
  useLayoutEffect(() => hideTooltip, []);
  const textOf = (value: number) => (side ? exact(value, side.dtype !== "float64") : brief(value));
  const onPointerMove = (event: PointerEvent) => {
    const cell = cellUnder(mosaic, event.offsetX, event.offsetY);
    if (!cell || !picture) return hideTooltip();
    const at = offsetOf(mosaic, cell);
    const index = indexText(unpack(picture.places).numbers[at] ?? 0, picture.shape);
    showTooltip(event, `${title} ${index}\n${textOf(values[at] ?? Number.NaN)}`);
  };
  const absent = side
    ? side.dtype
      ? "It has no numbers to draw."
      : "This run lacks it."
    : "They cannot be subtracted.";
  const isZero = !side && !!picture && Array.from(values).every((value) => value === 0);
  const words = !picture ? absent : isZero ? "All 0" : values.length === 1 ? textOf(values[0] ?? Number.NaN) : "";
  return (
    <figure aria-label={title}>
      <figcaption class="clipped">
        <b>{title}</b> <span class="muted">{side?.dtype && `${side.dtype} [${side.shape.join(", ")}]`}</span>
      </figcaption>
      <div ref={holder} class="canvas-holder">
        {words ? <p>{words}</p> : <canvas ref={canvas} onPointerMove={onPointerMove} onPointerLeave={hideTooltip} />}
      </div>
      <footer>{!words && <ColourBar scale={scale} />}</footer>
    </figure>
  );
}

function Sources({ run, side }: { run: string; side: Side }) {
  const excerpts = [side.source, side.library_source].filter((each) => each !== null);
  return (
    <section aria-label={`Source in ${run}`}>
      {excerpts.map((each) => (
        <Lines key={each.file} run={run} excerpt={each} reach={excerpts.length > 1 ? 1 : 2} />
      ))}
      {!excerpts.length && <p class="muted">{run} has no source line for this tensor.</p>}
    </section>
  );
}

function Lines({ run, excerpt, reach }: { run: string; excerpt: Excerpt; reach: number }) {
  const { file, line, first_line, lines } = excerpt;
  return (
    <div class="source">
      <header class="clipped" title={file}>
        <b>{run}</b> {placeText(excerpt)}
      </header>
      {lines.map(
        (text, at) =>
          Math.abs(first_line + at - line) <= reach && (
            <div key={at} class="source-line" aria-current={first_line + at === line ? "location" : undefined}>
              <span class="gutter">{first_line + at}</span>
              <Code pieces={highlight(text, true)[0] ?? []} />
            </div>
          ),
      )}
    </div>
  );
}
