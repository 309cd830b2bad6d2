import { batch } from "@preact/signals";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { unpack } from "../api/cells";
import { post } from "../api/client";
import type { ExamplePicture, Examples, ShownExample, Stop } from "../api/types";
import { drawCells, penFor } from "../drawing/canvas";
import { photograph } from "../drawing/colours";
import { MarkCounts } from "../drawing/legends";
import { drawMarks } from "../drawing/marks";
import { fitMosaic } from "../drawing/mosaic";
import { useFetched } from "../state/fetched";
import { lookOf, PLAIN_LOOK } from "../state/looks";
import { openFromStop } from "../state/selection";
import { aboutProgram } from "../state/session";
import { brief, count } from "../text/numbers";
import { shapeText, sizeOf, spreadText } from "../text/tensors";
import { Button } from "../widgets/Button";

const PICTURE_PIXELS = 96;
const WIDEST_PIXELS = 192;

/** The examples behind a fault, one at a time and the worst first. */
export function GuiltyExample({ stop, examples }: { stop: Stop; examples: Examples }) {
  const [position, setPosition] = useState(0);
  const example = examples.worst_first[position];
  const { value: shown, error } = useFetched(
    example
      ? aboutProgram(
          `example:${stop.id}:${position}`,
          () => 0,
          (program) => post("example", { stop: stop.id, position }, program),
        )
      : null,
  );
  if (!example) return null;
  const total = examples.worst_first.length;
  const move = (by: number) => setPosition((position + by + total) % total);
  const problem = error ?? shown?.unavailable;
  return (
    <figure class="example" aria-label="Guilty example" aria-busy={!shown && !error}>
      {shown && !problem && (
        <button
          type="button"
          class={shown.picture ? "" : "values"}
          aria-label={`Open row ${example.row} of ${examples.tensor} in the viewer`}
          title={describe(examples, shown)}
          onClick={() => open(stop, examples, shown)}
        >
          {shown.picture ? <Picture picture={shown.picture} /> : <Values shown={shown} />}
        </button>
      )}
      <figcaption>
        {example.index !== null && <b>Example {example.index}</b>}
        <span>row {example.row}</span>
        {shown?.label && <span>label {shown.label}</span>}
        {shown?.summary && <MarkCounts summary={shown.summary} />}
        {problem && <span class="muted">Not shown: {problem}.</span>}
        {total > 1 && (
          <span class="buttons">
            <Button kind="quiet" icon="left" label="Previous example" onClick={() => move(-1)} />
            {position + 1} of {count(total)}
            <Button kind="quiet" icon="right" label="Next example" onClick={() => move(1)} />
          </span>
        )}
      </figcaption>
    </figure>
  );
}

function describe({ tensor }: Examples, { slicing, shape, summary, picture }: ShownExample): string {
  const drawn =
    picture &&
    `Drawn ${picture.height} × ${picture.width}, from black at ${brief(picture.black)} to white at ${brief(picture.white)}`;
  const isPooled = picture && sizeOf(picture.planes.shape.slice(1)) < picture.height * picture.width;
  const pooled = isPooled && "Each dot is the peak of a block of pixels";
  const lines = [`${tensor}${slicing}, of shape ${shapeText(shape)}`, summary && spreadText(summary), drawn, pooled];
  return [...lines, "Click to open it in the viewer"].filter(Boolean).join("\n");
}

/** The program may have trained on, so the viewer is also told which of the tensor's values is meant. */
function open(stop: Stop, { tensor }: Examples, { sample, slicing, shape, first_bad, picture }: ShownExample): void {
  batch(() => {
    openFromStop(tensor);
    lookOf(tensor).value = {
      ...PLAIN_LOOK,
      slicing,
      mode: picture && shape.filter((size) => size > 1).length > 1 ? "Image" : "Numbers",
      cursor: first_bad,
      index: first_bad ?? [],
      chosen: sample === null ? null : { sample, stop: stop.id },
    };
  });
}

function Picture({ picture }: { picture: ExamplePicture }) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const zoom = Math.min(PICTURE_PIXELS / picture.height, WIDEST_PIXELS / picture.width);
  // A whole number of screen pixels for each of a small picture's own keeps them all of one size.
  const scale = zoom > 2 ? Math.floor(zoom) : zoom;
  const [width, height] = [Math.ceil(picture.width * scale), Math.ceil(picture.height * scale)];
  useLayoutEffect(() => {
    const pen = penFor(canvas.current, { width, height });
    if (!pen) return;
    const { numbers, shape } = unpack(picture.planes);
    const [channels = 1, rows = 1, columns = 1] = shape;
    const { colours, sums } = photograph(numbers, channels, picture.black, picture.white);
    const mosaic = fitMosaic([1, rows, columns], { x: 0, y: 0, width, height }, { square: false });
    drawCells(pen, mosaic, colours, sums);
    drawMarks(pen, mosaic, sums);
  }, [picture, width, height]);
  return <canvas ref={canvas} style={{ width: `${width}px`, height: `${height}px` }} />;
}

function Values({ shown: { values, start, shape } }: { shown: ShownExample }) {
  return (
    <>
      {start > 0 && <span class="muted">…</span>}
      {values.map((text, at) => (
        <span key={at} class={/^(NaN|[-+]Inf)$/.test(text) ? "problem" : ""}>
          {text}
        </span>
      ))}
      {start + values.length < sizeOf(shape) && <span class="muted">…</span>}
    </>
  );
}
