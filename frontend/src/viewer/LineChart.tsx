import { Chart } from "../drawing/Chart";
import { markFor } from "../drawing/marks";
import { titleOfPane } from "../state/selection";
import { count } from "../text/numbers";
import { Button } from "../widgets/Button";
import { indexAt } from "./axes";
import { Figure } from "./Figure";
import { fitRange, lengthOf, rangeFrom } from "./ranges";
import { type Scene, spanOf, useWindow } from "./scene";

const POINTS = 1024;

export function LineChart({ scene }: { scene: Scene }) {
  const { axes, look, cursor, change } = scene;
  const size = scene.shape[axes.columns ?? -1] ?? 1;
  const range = fitRange(look.columns, size);
  const outcome = useWindow(scene, { columns: spanOf(axes.columns, range, POINTS) });
  const windowed = outcome.value;
  const stride = windowed?.strides[2] ?? 1;
  const values = Array.from(windowed?.cells.numbers ?? []);
  const x = values.map((_, at) => (windowed?.window.columns?.start ?? 0) + at * stride);
  const marks = values.flatMap((value, at) => {
    const mark = markFor(value);
    return mark ? [{ x: x[at] as number, mark }] : [];
  });
  const earlier = windowed?.before ? [{ label: "previous", values: windowed.before.numbers }] : [];
  return (
    <Figure outcome={outcome}>
      <Chart
        label={`Line chart of ${titleOfPane(scene.name)}`}
        xLabel={scene.slicing ? "index in the slice" : "index"}
        x={x}
        series={[{ label: "value", values }, ...earlier]}
        marks={marks}
        pointer={cursor?.[axes.columns ?? -1]}
        onPick={(at) => change({ cursor: indexAt(axes, scene.index, { columns: x[at] }) })}
        onZoom={(low, high) => change({ columns: rangeFrom(low, Math.max(2, high - low + 1), size) })}
      />
      <figcaption>
        <span class="grow clipped">
          Drag across the chart to zoom.
          {stride > 1 && ` Each point is the most extreme of ${count(stride)}.`}
        </span>
        <Button
          kind="quiet"
          icon="fit"
          label="Show the whole tensor"
          disabled={lengthOf(range) === size}
          onClick={() => change({ columns: null })}
        />
      </figcaption>
    </Figure>
  );
}
