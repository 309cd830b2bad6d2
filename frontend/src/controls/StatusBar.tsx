import { showSavedStops } from "../saved/SavedList";
import { tensors } from "../state/catalog";
import { compareNewest, recordedRuns } from "../state/comparing";
import { savedGroups } from "../state/savedStops";
import { state } from "../state/session";
import { bytes, counted } from "../text/numbers";
import { Button } from "../widgets/Button";
import { Dialog, openDialog } from "../widgets/Dialog";
import { Snippets } from "./Welcome";

function showSnippets(): void {
  openDialog(
    <Dialog title="Attach a program">
      <Snippets />
    </Dialog>,
  );
}

export function StatusBar() {
  if (!state.value) return null;
  const { address, memory_used, memory_budget, dropped_values } = state.value;
  return (
    <footer class="status-bar">
      <span>{address ? `Listening on ${address}` : "The debugger's port is closed"}</span>
      <Button kind="link" onClick={showSnippets}>
        Attach a program
      </Button>
      {savedGroups.value.length > 0 && (
        <Button kind="link" onClick={showSavedStops}>
          {counted(savedGroups.value.length, "saved stop")}
        </Button>
      )}
      {recordedRuns.value.filter((run) => !run.problem).length > 1 && (
        <Button kind="link" onClick={compareNewest}>
          Compare runs
        </Button>
      )}
      <span class="grow" />
      <span>{counted(tensors.value.length, "tensor")}</span>
      {dropped_values > 0 && (
        <span class="caveat" title="The oldest values make room for new ones. Their summaries stay.">
          {counted(dropped_values, "value")} dropped
        </span>
      )}
      <span title="Set the budget with --debugger_memory_mb">
        Memory {bytes(memory_used)} of {bytes(memory_budget)}
      </span>
    </footer>
  );
}
