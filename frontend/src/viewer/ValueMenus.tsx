import { post, Refused, urlOf } from "../api/client";
import type { Locate, SampleRow } from "../api/types";
import { orComplain } from "../state/complaints";
import { counted } from "../text/numbers";
import { Button } from "../widgets/Button";
import { openMenu } from "../widgets/Menu";
import type { Mode } from "./axes";
import { lengthOf, type Range, rangeAround } from "./ranges";
import type { Scene } from "./scene";

const TARGETS: Record<Locate["what"], string> = {
  nan: "First NaN",
  nonfinite: "First NaN or Inf",
  min: "Minimum",
  max: "Maximum",
};
// On a longer axis one element cannot be made out, so a jump also zooms in.
const DISCERNIBLE = 128;

async function jump({ sample, slicing, shape, axes, look, change }: Scene, mode: Mode, what: Locate["what"]) {
  const { index } = await post("query", { sample: sample.id, slicing, query: { type: "locate", what } });
  if (!index) throw new Refused(404, `There is no ${TARGETS[what].replace("First ", "")} in this value.`);
  const around = (axis: number | null, now: Range | null, near: number) => {
    const size = axis === null ? 1 : (shape[axis] ?? 1);
    const length = now ? lengthOf(now) : size;
    return rangeAround(axis === null ? 0 : (index[axis] ?? 0), length > DISCERNIBLE ? near : length, size);
  };
  const zooms = mode === "Heatmap" || mode === "Image" || mode === "Line";
  const columns = around(axes.columns, look.columns, mode === "Line" ? DISCERNIBLE : 8);
  const view = zooms ? { columns, rows: mode === "Line" ? look.rows : around(axes.rows, look.rows, 12) } : {};
  change({ index, cursor: index, mode: zooms ? mode : "Numbers", ...view });
}

function download(samples: readonly SampleRow[], slicing: string, format: "npy" | "csv"): void {
  const link = document.createElement("a");
  link.href = urlOf("download", { sample: samples.map(({ id }) => id).join(), slicing, format });
  link.download = "";
  link.click();
}

interface Props {
  scene: Scene;
  mode: Mode;
  history: readonly SampleRow[];
  disabled: boolean;
}

export function ValueMenus({ scene, mode, history, disabled }: Props) {
  const jumps = (Object.keys(TARGETS) as Locate["what"][]).map((what) => ({
    label: TARGETS[what],
    run: () => void orComplain(jump(scene, mode, what)),
  }));
  const kept = mode === "History" ? history.filter((each) => each.unavailable === null) : [];
  const all = counted(kept.length, kept.length < history.length ? "kept value" : "value");
  const samples = kept.length ? kept : [scene.sample];
  const downloads = [
    {
      label: kept.length > 1 ? `${all} as NumPy (.npz)` : "NumPy (.npy)",
      run: () => download(samples, scene.slicing, "npy"),
    },
    { label: kept.length > 1 ? `${all} as CSV` : "CSV", run: () => download(samples, scene.slicing, "csv") },
  ];
  return (
    <span class="buttons">
      <Button
        kind="quiet"
        icon="target"
        label="Jump to"
        title="Jump to the first NaN, the minimum or the maximum"
        opensMenu
        disabled={disabled || scene.sample.dtype === "string"}
        onClick={(event) => openMenu(event, "Jump to", jumps)}
      />
      <Button
        kind="quiet"
        icon="download"
        label="Download"
        opensMenu
        disabled={disabled && !kept.length}
        onClick={(event) => openMenu(event, scene.slicing ? "Download this slice" : "Download", downloads)}
      />
    </span>
  );
}
