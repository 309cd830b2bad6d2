import { post } from "../api/client";
import { controllable } from "../state/commands";
import { orComplain } from "../state/complaints";
import { savedStops } from "../state/savedStops";
import { isSaved, pickProgram, program } from "../state/session";
import { Button } from "../widgets/Button";

export function SaveButton({ kind }: { kind?: "link" }) {
  const shown = program.value;
  const stop = shown?.stop;
  if (!shown?.capabilities.can_save || !stop) return null;
  return (
    <Button
      kind={kind}
      label="Save this stop"
      title="Write this stop to disk, with its tensors, weights and sources. It opens later without the program."
      disabled={!controllable.value || !!shown.saving}
      onClick={() => void orComplain(post("save", { stop: stop.id }, shown.id))}
    >
      Save
    </Button>
  );
}

/** How far saving the stop has come, why it failed, or where the stop now is. */
export function SaveProgress() {
  const shown = program.value;
  const path = shown?.last_stop?.saved;
  if (!shown || isSaved.value || !(shown.saving || shown.save_error || path)) return null;
  const listed = savedStops.value?.rows.find((row) => row.path === path && row.can_open);
  return (
    <p class="save-progress" role="status" aria-label="Saving">
      {shown.saving ? (
        shown.saving
      ) : shown.save_error ? (
        <span class="problem">Not saved: {shown.save_error}</span>
      ) : (
        <>
          <span class="clipped" title={path}>
            Saved in <code>{path}</code>
          </span>
          {listed ? (
            <Button kind="link" onClick={() => pickProgram(listed.id)}>
              Open the saved stop
            </Button>
          ) : (
            <span class="muted">
              Show it with <code>tb-debugger open</code>
            </span>
          )}
        </>
      )}
    </p>
  );
}
