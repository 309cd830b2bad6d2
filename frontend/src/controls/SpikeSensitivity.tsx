import { useState } from "preact/hooks";
import { post } from "../api/client";
import type { ProgramState } from "../api/types";
import { canFindSpikes } from "../state/commands";
import { program } from "../state/session";
import { brief } from "../text/numbers";
import { Button } from "../widgets/Button";
import { Dialog, openDialog } from "../widgets/Dialog";

/** Shows the sensitivity that is in force, and opens the dialog that changes it. */
export function SensitivityButton() {
  const shown = program.value;
  if (!shown) return null;
  const value = brief(shown.spike_sensitivity, 3);
  return (
    <Button
      label={`Spike sensitivity: ${value}`}
      disabled={!canFindSpikes.value}
      onClick={() => openDialog(<SensitivityDialog shown={shown} />)}
    >
      {value}×
    </Button>
  );
}

function SensitivityDialog({ shown }: { shown: ProgramState }) {
  const [typed, setTyped] = useState(String(shown.spike_sensitivity));
  const run = () => post("set_spike_sensitivity", { sensitivity: Number(typed) }, shown.id);
  return (
    <Dialog title="Spike sensitivity" submit={{ label: "Set", run }}>
      <div class="form-row">
        <span>Sensitivity</span>
        <input
          type="number"
          class="grow"
          aria-label="Sensitivity"
          step="any"
          required
          onFocus={(event) => event.currentTarget.select()}
          onInput={(event) => setTyped(event.currentTarget.value)}
          defaultValue={String(shown.spike_sensitivity)}
        />
      </div>
      <p class="muted">
        2 stops at a jump half as large, and 0.5 needs one twice as large. It applies from the next update, and to later
        runs of this script.
      </p>
    </Dialog>
  );
}
