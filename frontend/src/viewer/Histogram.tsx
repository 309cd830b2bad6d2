import { useLayoutEffect } from "preact/hooks";
import { Chart } from "../drawing/Chart";
import { titleOfPane } from "../state/selection";
import { sizeOf } from "../text/tensors";
import { Empty } from "../widgets/Empty";
import { Figure } from "./Figure";
import { type Scene, useQuery } from "./scene";

export function Histogram({ scene: { subject, name, sample, measured, shape, onShown } }: { scene: Scene }) {
  const bins = Math.min(64, Math.max(8, Math.ceil(2 * Math.sqrt(sizeOf(shape)))));
  const outcome = useQuery(subject, { sample: sample.id, slicing: measured, query: { type: "statistics", bins } });
  const shown = outcome.value?.request.sample;
  useLayoutEffect(() => {
    if (shown !== undefined) onShown(shown);
  }, [shown, onShown]);
  const { counts = [], edges: [low = 0, high = 0] = [] } = outcome.value ?? {};
  const centres = counts.map((_, at) => low + (high / counts.length - low / counts.length) * (at + 0.5));
  const [x, values] = low < high ? [centres, counts] : [[low], [counts.reduce((sum, each) => sum + each, 0)]];
  return (
    <Figure outcome={outcome}>
      {counts.length > 0 && (
        <Chart
          label={`Histogram of ${titleOfPane(name)}`}
          xLabel="value"
          x={x}
          series={[{ label: "elements", values }]}
          bars
        />
      )}
      {outcome.value && !counts.length && <Empty title="No finite values to count" />}
    </Figure>
  );
}
