import { useState } from "preact/hooks";
import type { Breakpoint } from "../api/types";
import { spell } from "../expressions/completion";
import { ExpressionInput } from "../expressions/ExpressionInput";
import { editBreakpoints, placeName } from "../state/breakpoints";
import { tensorsByName } from "../state/catalog";
import { Dialog } from "../widgets/Dialog";
import { WholeNumber } from "../widgets/fields";

const TITLES = { break: "Breakpoint", log: "Log point", watch: "Recording" };

/** Without a tensor, the server puts it at the last tensor that its expressions read. It replaces `point`. */
export function BreakpointDialog({ point }: { point: Breakpoint }) {
  const [draft, setDraft] = useState(point);
  const change = (fields: Partial<Breakpoint>) => setDraft((old) => ({ ...old, ...fields }));
  const kind = tensorsByName.value.get(point.tensor)?.kind;
  const example = kind && kind !== "point" ? spell(point.tensor) : null;
  const add = [{ ...draft, condition: draft.condition.trim(), message: draft.message.trim() }];
  return (
    <Dialog
      title={TITLES[point.action] + (placeName(point) && ` at ${placeName(point)}`)}
      submit={{ label: "Save", run: () => editBreakpoints({ add, remove: [point] }) }}
    >
      {point.action === "log" && (
        <div class="form-row">
          <span>Print</span>
          <ExpressionInput
            label="Expression to print"
            placeholder={example ? `${example}.mean()` : "step"}
            value={draft.message}
            onInput={(message) => change({ message })}
          />
        </div>
      )}
      <div class="form-row">
        <span>Only if</span>
        <ExpressionInput
          label="Condition"
          placeholder={example ? `step > 100 and ${example}.std() < 1e-7` : "step > 100"}
          value={draft.condition}
          onInput={(condition) => change({ condition })}
        />
      </div>
      <div class="form-row">
        <span>From hit</span>
        <WholeNumber
          label="From hit"
          value={Math.max(1, draft.from_hit)}
          min={1}
          max={1e12}
          onChange={(hit) => change({ from_hit: hit > 1 ? hit : 0 })}
        />
        <span class="muted">Earlier times that the condition holds are passed over.</span>
      </div>
      {point.file && <p class="muted">It is checked before the line runs, and can read the function's variables.</p>}
      {!placeName(point) && (
        <p class="muted">It is checked at the last tensor that it reads, or else as each step starts.</p>
      )}
    </Dialog>
  );
}
