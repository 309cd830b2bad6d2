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
import { ElementBar } from "./ElementBar";
import { Heatmap } from "./Heatmap";
import { Histogram } from "./Histogram";
import { History } from "./History";
import { LineChart } from "./LineChart";
import { NumberGrid } from "./NumberGrid";
import { SliceField } from "./SliceField";
import { type Scene, useQuery } from "./scene";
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

  // While a slice is refused, the last one that was accepted stays on screen.
  const sliced = useQuery(
    name,
    look.slicing && hasValue ? { sample: sample.id, slicing: look.slicing, query: { type: "shape" } } : null,
  );
  const slicing = sliced.value?.request.slicing ?? "";
  const shape = sliced.value?.shape ?? sample.shape;
  const subject = JSON.stringify([programKey.value, name, slicing]);

  const modes = modesFor(shape, sample.dtype);
  const mode = look.mode && modes.includes(look.mode) ? look.mode : defaultMode(shape, sample.dtype);
  const layout = shape.length === sample.shape.length ? tensorsByName.value.get(name)?.layout : undefined;
  const chosenAxes = look.axes?.rank === shape.length ? look.axes : defaultAxes(shape, layout ?? "unknown");
  const earlier = history[position - 1];
  const comparable = earlier?.unavailable === null && shapeText(earlier.shape) === shapeText(sample.shape);
  const [shownSample, onShown] = useState<number | null>(null);
  const scene: Scene = {
    subject,
    name,
    sample,
    previous: look.compare && comparable ? earlier : null,
    slicing,
    shape,
    axes: axesIn(mode, chosenAxes, shape),
    index: fitIndex(look.index, shape),
    cursor: look.cursor?.length === shape.length ? fitIndex(look.cursor, shape) : null,
    look,
    change,
    onShown,
  };

  // Statistics read every element, which takes seconds on a huge tensor, so they wait for the picture.
  const unknown = (slicing !== "" || !sample.summary) && sample.dtype !== "string";
  const learnedByHistogram = mode === "Histogram" && !slicing;
  const statistics = useQuery(
    `${subject}:${sample.id}`,
    unknown && hasValue && shownSample === sample.id && !learnedByHistogram
      ? { sample: sample.id, slicing, query: { type: "statistics" } }
      : null,
  );
  const summary = unknown && hasValue ? statistics.value?.summary : sample.summary;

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
        <SliceField
          value={look.slicing}
          result={slicing && !compact ? shapeText(shape) : null}
          problem={sliced.error}
          onChange={(text) => change({ slicing: text, cursor: null, rows: null, columns: null })}
        />
        <ValueMenus scene={scene} mode={mode} disabled={!drawable} />
      </div>
      {spatial && drawable && <AxisControls scene={scene} mode={mode} chosen={chosenAxes} />}
      {mode === "History" ? (
        <History history={history} position={position} onPosition={onPosition} />
      ) : drawable ? (
        <Picture scene={scene} mode={mode} />
      ) : (
        <Empty title={hasValue ? `No elements: the shape is ${shapeText(shape)}` : "No value to show"}>
          {sample.unavailable && <p>{sample.unavailable}.</p>}
        </Empty>
      )}
      <div class="bar" role="group" aria-label="Statistics">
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
