import { showSavedStops } from "../saved/SavedList";
import { controllable } from "../state/commands";
import { selected } from "../state/selection";
import { isSaved, program } from "../state/session";
import { Button } from "../widgets/Button";
import { openDialog } from "../widgets/Dialog";
import { openMenu } from "../widgets/Menu";
import { RUN_ACTIONS, run } from "./actions";
import { StepsDialog, UntilDialog } from "./ContinueDialogs";
import { ProgramPicker, RankPicker } from "./ProgramPicker";
import { Status } from "./Status";
import { showShortcuts } from "./shortcuts";

function openContinueMenu(event: MouseEvent): void {
  const tensor = selected.value;
  openMenu(event, "Continue", [
    { label: "For a number of steps…", run: () => openDialog(<StepsDialog />) },
    { label: "Until a condition holds…", run: () => openDialog(<UntilDialog tensors={tensor ? [tensor] : []} />) },
    {
      label: `To ${tensor ?? "the selected tensor"}`,
      disabled: tensor === null,
      run: () => run({ action: "to_tensor", tensors: [tensor ?? ""] }),
    },
  ]);
}

export function Toolbar() {
  const [resume, ...others] = RUN_ACTIONS.map(({ name, action, icon, keys, meaning, enabled }) => (
    <Button
      key={name}
      icon={icon}
      kind={action === "until_nonfinite" ? "primary" : undefined}
      title={keys.length ? `${meaning} (${keys.join(" or ")})` : meaning}
      disabled={!enabled.value}
      onClick={() => run({ action })}
    >
      {name}
    </Button>
  ));
  return (
    <header class="toolbar">
      <ProgramPicker />
      <RankPicker />
      <Status />
      {program.value?.capabilities.can_pause && (
        <div class="run-controls" role="group" aria-label="Run control">
          <span class="joined">
            {resume}
            <Button
              icon="down"
              label="More ways to run"
              opensMenu
              disabled={!controllable.value}
              onClick={openContinueMenu}
            />
          </span>
          {others}
        </div>
      )}
      {isSaved.value && <Button onClick={showSavedStops}>All saved stops</Button>}
      <Button kind="quiet" label="Keyboard shortcuts" onClick={showShortcuts}>
        ?
      </Button>
    </header>
  );
}
