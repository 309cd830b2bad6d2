import { useState } from "preact/hooks";
import type { Condition } from "../api/types";
import { breakpoints } from "../state/breakpoints";
import { tensorsByName } from "../state/catalog";
import { command } from "../state/commands";
import { counted } from "../text/numbers";
import { Dialog } from "../widgets/Dialog";
import { Select, WholeNumber } from "../widgets/fields";
import { hasThreshold, MEASURE_WORDS } from "./wording";

export function StepsDialog() {
  const [steps, setSteps] = useState(10);
  const submit = { label: "Continue", run: () => command({ action: "steps", steps }) };
  return (
    <Dialog title="Continue for a number of steps" submit={submit}>
      <div class="form-row">
        <span>Steps</span>
        <WholeNumber label="Steps" value={steps} min={1} max={1e12} onChange={setSteps} />
      </div>
      <p class="muted">Breakpoints on the way do not stop the program.</p>
    </Dialog>
  );
}

type Scope = "all" | "given" | "marked";

/** `tensors` come chosen. All tensors, and those with breakpoints, are on offer beside them. */
export function UntilDialog({ tensors }: { tensors: string[] }) {
  const [measure, setMeasure] = useState<Condition["measure"]>("nonfinite");
  const [side, setSide] = useState<"above" | "below">("above");
  const [threshold, setThreshold] = useState("");
  const [scope, setScope] = useState<Scope>(tensors.length ? "given" : "all");
  const marked = [...new Set(breakpoints.value.map((point) => point.tensor))].filter((name) =>
    tensorsByName.value.has(name),
  );
  const names = { all: [], given: tensors, marked };
  const scopeWords = {
    all: "any tensor",
    given: tensors.length === 1 ? `${tensors[0]}` : counted(tensors.length, "chosen tensor"),
    marked: `${counted(marked.length, "tensor")} with breakpoints`,
  };
  const condition = { measure, above: side === "above", threshold: Number(threshold) };
  const submit = { label: "Continue", run: () => command({ action: "until", tensors: names[scope], condition }) };
  return (
    <Dialog title="Continue until a condition holds" submit={submit}>
      <div class="form-row">
        <span>Stop at</span>
        <Select
          label="Measure"
          value={measure}
          options={Object.keys(MEASURE_WORDS) as Condition["measure"][]}
          textOf={(each) => MEASURE_WORDS[each]}
          onChange={setMeasure}
        />
        {hasThreshold(measure) && (
          <>
            <Select label="Side" value={side} options={["above", "below"]} onChange={setSide} />
            <input
              type="number"
              class="grow"
              aria-label="Threshold"
              step="any"
              required
              onInput={(event) => setThreshold(event.currentTarget.value)}
              defaultValue={threshold}
            />
          </>
        )}
      </div>
      <div class="form-row">
        <span>In</span>
        <Select
          label="Tensors"
          value={scope}
          options={(["all", "given", "marked"] as const).filter((each) => each === "all" || names[each].length)}
          textOf={(each) => scopeWords[each]}
          onChange={setScope}
        />
      </div>
      <p class="muted">The program stops before anything uses the tensor. Breakpoints on the way do not stop it.</p>
    </Dialog>
  );
}
