import { useState } from "preact/hooks";
import type { SampleRow } from "../api/types";
import { MarkCounts } from "../drawing/legends";
import { tensorsByName } from "../state/catalog";
import { type Look, lookOf } from "../state/looks";
import { programKey } from "../state/session";
import { countsText, shapeText, sizeOf, spreadText } from "../text/tensors";
import { Empty } from "../widgets/Empty";
import { Checkbox, Segments, Select } from "../widgets/fields";
import { AxisControls } from "./AxisControls";
import { axesIn, defaultAxes, defaultMode, fitIndex, type Mode, modesFor } from "./axes";
import { ChangeCount } from "./ChangeCount";
import { ElementBar } from "./ElementBar";
import { Heatmap } from "./Heatmap";
import { Histogram } from "./Histogram";
import { History } from "./History";
import { LineChart } from "./LineChart";
import { NumberGrid } from "./NumberGrid";
import { SliceField } from "./SliceField";
import { type Scene, useLastAnswer, useQuery } from "./scene";
import { ValueMenus } from "./ValueMenus";

interface Props {
  name: string;
  compact: boolean;
  history: readonly SampleRow[];
  position: number;
  onPosition: (position: number) => void;
  whyNotEditable: string | null;
}

/** The controls and the figure for one value. */
export function Explorer({ name, compact, history, position, onPosition, whyNotEditable }: Props) {
  const sample = history[position] as SampleRow;
  const kept = lookOf(name);
  const look = kept.value;
  const change = (fields: Partial<Look>) => {
    kept.value = { ...kept.value, ...fields };
  };
  const hasValue = sample.unavailable === null;

  // While a slice is refused, the last one that was accepted for this very value stays on screen.
  const sliced = useLastAnswer(
    name,
    look.slicing && hasValue ? { sample: sample.id, slicing: look.slicing, query: { type: "shape" } } : null,
  );
  const accepted = sliced.error && sliced.value?.request.sample !== sample.id ? undefined : sliced.value;
  const slicing = accepted?.request.slicing ?? "";
  const shape = accepted?.shape ?? sample.shape;
  const subject = JSON.stringify([programKey.value, name, slicing]);

  const modes = modesFor(shape, sample.dtype);
  const mode = look.mode && modes.includes(look.mode) ? look.mode : defaultMode(shape, sample.dtype);
  const row = tensorsByName.value.get(name);
  // One example of a batch has its channels at the same end as the whole batch.
  const isExample = row?.layout === "channels_first" && /^\[?\s*-?\d+\s*\]?$/.test(slicing);
  const layout = (shape.length === sample.shape.length || isExample ? row?.layout : null) ?? "unknown";
  const index = fitIndex(look.index, shape);
  const measured = row?.kind === "attention" && !slicing ? `[${index[0]}]` : slicing;
  const chosenAxes = look.axes?.rank === shape.length ? look.axes : defaultAxes(shape, layout);
  const earlier = history[position - 1];
  const comparable = earlier?.unavailable === null && shapeText(earlier.shape) === shapeText(sample.shape);
  const [shownSample, onShown] = useState<number | null>(null);
  const scene: Scene = {
    subject,
    name,
    sample,
    previous: look.compare && comparable ? earlier : null,
    slicing,
    measured,
    shape,
    axes: axesIn(mode, chosenAxes, shape, layout),
    index,
    cursor: look.cursor?.length === shape.length ? fitIndex(look.cursor, shape) : null,
    look,
    change,
    onShown,
  };

  // Statistics read every element, which takes seconds on a huge tensor, so they wait for the picture.
  const unknown = (measured !== "" || !sample.summary) && sample.dtype !== "string";
  const learnedByHistogram = mode === "Histogram" && !measured;
  const statistics = useQuery(
    `${subject}:${sample.id}:${measured}`,
    unknown && hasValue && shownSample === sample.id && !learnedByHistogram
      ? { sample: sample.id, slicing: measured, query: { type: "statistics" } }
      : null,
  );
  const summary = unknown && (hasValue || measured) ? statistics.value?.summary : sample.summary;

  const spatial = mode !== "Histogram" && mode !== "History";
  const drawable = hasValue && sizeOf(shape) > 0;
  const ModeChoice = compact ? Select<Mode> : Segments<Mode>;
  const compareTitle = comparable
    ? `Mark what has changed since the previous value, of ${earlier.when}`
    : earlier?.unavailable
      ? `There is nothing to compare with: ${earlier.unavailable}`
      : "There is no earlier value of this shape to compare with yet";
  return (
    <>
      <div class="bar wrapping">
        <ModeChoice label="Show as" value={mode} options={modes} onChange={(chosen) => change({ mode: chosen })} />
        <span class="slice-controls">
          <SliceField
            value={look.slicing}
            problem={sliced.error}
            onChange={(text) => change({ slicing: text, cursor: null, rows: null, columns: null })}
          />
          <ValueMenus scene={scene} mode={mode} history={history} disabled={!drawable} />
        </span>
      </div>
      {slicing && (
        <p class="bar slice-note muted">
          <span class="clipped">Indices count within the slice, of shape {shapeText(shape)}.</span>
        </p>
      )}
      {spatial && drawable && <AxisControls scene={scene} mode={mode} chosen={chosenAxes} />}
      {mode === "History" ? (
        <History subject={subject} slicing={measured} history={history} position={position} onPosition={onPosition} />
      ) : drawable ? (
        <Picture scene={scene} mode={mode} />
      ) : (
        <Empty title={hasValue ? `No elements: the shape is ${shapeText(shape)}` : "No value to show"}>
          {sample.unavailable && <p>{sample.unavailable}.</p>}
        </Empty>
      )}
      <div class="bar" role="group" aria-label="Statistics">
        {measured !== slicing && <span>Example {index[0]}:</span>}
        {summary && <MarkCounts summary={summary} />}
        <span class="grow clipped muted" title={summary ? `${spreadText(summary)}\n${countsText(summary)}` : undefined}>
          {summary ? spreadText(summary) : statistics.busy ? "Computing statistics…" : statistics.error}
        </span>
        {spatial && history.length > 1 && (
          <Checkbox
            label="Compare"
            title={compareTitle}
            checked={look.compare}
            onChange={(compare) => change({ compare })}
          />
        )}
      </div>
      {scene.previous && spatial && drawable && <ChangeCount scene={scene} />}
      {look.compare && spatial && !comparable && history.length > 1 && <p class="bar caveat">{compareTitle}.</p>}
      <ElementBar scene={scene} drawable={drawable} whyNotEditable={whyNotEditable} />
    </>
  );
}

function Picture({ scene, mode }: { scene: Scene; mode: Exclude<Mode, "History"> }) {
  if (mode === "Numbers") return <NumberGrid scene={scene} />;
  if (mode === "Line") return <LineChart scene={scene} />;
  if (mode === "Histogram") return <Histogram scene={scene} />;
  return <Heatmap key={mode} scene={scene} asImage={mode === "Image"} />;
}
