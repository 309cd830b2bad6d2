import type { RunChoice, RunRow } from "../api/types";
import { startText } from "../controls/wording";
import { compareNewest, comparing, recordedRuns } from "../state/comparing";
import { Button } from "../widgets/Button";
import { Select } from "../widgets/fields";

function stepsText({ first_step, steps }: RunRow): string {
  return steps === 1 ? `step ${first_step}` : `steps ${first_step} to ${first_step + steps - 1}`;
}

/** The welcome page's list. */
export function RecordedRuns() {
  const runs = recordedRuns.value;
  return (
    <section class="recorded-runs" aria-label="Recorded runs">
      <ul>
        {runs.map((run) => (
          <li key={run.id}>
            <b class="clipped">{run.place}</b>
            <span class={`grow ${run.problem ? "problem" : "clipped muted"}`}>{run.problem || run.command}</span>
            {!run.problem && <span>{stepsText(run)}</span>}
            {!run.problem && <span class="muted">{startText(run.time)}</span>}
          </li>
        ))}
      </ul>
      {runs.filter((run) => !run.problem).length > 1 ? (
        <Button kind="primary" onClick={compareNewest}>
          Compare runs
        </Button>
      ) : (
        <p class="muted">To compare, record a second run here with tb-debugger record.</p>
      )}
    </section>
  );
}

export function RunPickers({ choice }: { choice: RunChoice }) {
  const change = (changes: Partial<RunChoice> | null) => {
    comparing.value = changes && { ...choice, ...changes };
  };
  const runs = new Map(recordedRuns.value.map((run) => [run.id, run]));
  const textOf = (id: string) => {
    const run = runs.get(id);
    return run ? `${run.place} · ${run.problem ? "damaged" : stepsText(run)}` : "Removed";
  };
  const picker = (key: "a" | "b") => (
    <span class="field">
      <b>{key.toUpperCase()}</b>
      <Select
        label={`Run ${key.toUpperCase()}`}
        value={choice[key]}
        options={[...new Set([...runs.keys(), choice[key]])]}
        textOf={textOf}
        onChange={(id) => change({ [key]: id })}
      />
    </span>
  );
  return (
    <header class="toolbar run-pickers">
      <Button icon="left" onClick={() => change(null)}>
        Back
      </Button>
      {picker("a")}
      {picker("b")}
      <Button onClick={() => change({ a: choice.b, b: choice.a })}>Swap</Button>
      <span class="grow" />
      <label class="field" title="The relative error that a layer may add. Leave it empty to go by the dtype.">
        Tolerance
        <input
          key={choice.tolerance}
          type="number"
          min={0}
          step="any"
          placeholder="by dtype"
          defaultValue={String(choice.tolerance ?? "")}
          onChange={({ currentTarget: input }) =>
            input.reportValidity() && change({ tolerance: input.value ? input.valueAsNumber : null })
          }
        />
      </label>
    </header>
  );
}
