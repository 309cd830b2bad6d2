import { useLayoutEffect } from "preact/hooks";
import { Chart } from "../drawing/Chart";
import { sizeOf } from "../text/tensors";
import { Empty } from "../widgets/Empty";
import { Figure } from "./Figure";
import { type Scene, useQuery } from "./scene";

export function Histogram({ scene: { subject, name, sample, slicing, shape, onShown } }: { scene: Scene }) {
  const bins = Math.min(64, Math.max(8, Math.ceil(2 * Math.sqrt(sizeOf(shape)))));
  const outcome = useQuery(subject, { sample: sample.id, slicing, query: { type: "statistics", bins } });
  const shown = outcome.value?.request.sample;
  useLayoutEffect(() => {
    if (shown !== undefined) onShown(shown);
  }, [shown, onShown]);
  const { counts = [], summary } = outcome.value ?? {};
  const [low, high] = [summary?.min ?? 0, summary?.max ?? 0];
  const centres = counts.map((_, at) => low + (high / counts.length - low / counts.length) * (at + 0.5));
  const [x, values] = low < high ? [centres, counts] : [[low], [counts.reduce((sum, each) => sum + each, 0)]];
  return (
    <Figure outcome={outcome}>
      {counts.length > 0 && (
        <Chart label={`Histogram of ${name}`} xLabel="value" x={x} series={[{ label: "elements", values }]} bars />
      )}
      {outcome.value && !counts.length && <Empty title="No finite values to count" />}
    </Figure>
  );
}
