import { showSavedStops } from "../saved/SavedList";
import { tensorsByName } from "../state/catalog";
import { controllable } from "../state/commands";
import { selectedTensor } from "../state/selection";
import { isSaved, program } from "../state/session";
import { Button } from "../widgets/Button";
import { openDialog } from "../widgets/Dialog";
import { openMenu } from "../widgets/Menu";
import { RUN_ACTIONS, run, titleOf } from "./actions";
import { StepsDialog, UntilDialog } from "./ContinueDialogs";
import { ProgramPicker, RankPicker } from "./ProgramPicker";
import { SensitivityButton } from "./SpikeSensitivity";
import { Status } from "./Status";
import { showShortcuts } from "./shortcuts";

function openContinueMenu(event: MouseEvent): void {
  const tensor = selectedTensor.value;
  const hasValue = tensor !== null && tensorsByName.value.get(tensor)?.kind !== "point";
  openMenu(event, "Continue", [
    { label: "For a number of steps…", run: () => openDialog(<StepsDialog />) },
    { label: "Until a condition holds…", run: () => openDialog(<UntilDialog tensors={hasValue ? [tensor] : []} />) },
    {
      label: `To ${tensor ?? "the selected tensor"}`,
      disabled: tensor === null,
      run: () => run({ action: "to_tensor", tensors: [tensor ?? ""] }),
    },
  ]);
}

export function Toolbar() {
  const [resume, ...others] = RUN_ACTIONS.map((each) => {
    const button = (
      <Button
        key={each.name}
        icon={each.icon}
        kind={each.action === "until_nonfinite" ? "primary" : undefined}
        label={each.name}
        title={titleOf(each)}
        disabled={!each.enabled.value}
        onClick={() => run({ action: each.action })}
      >
        <span class={each.action === "pause" || each.action === "detach" ? "optional" : ""}>{each.name}</span>
      </Button>
    );
    if (each.action !== "until_spike") return button;
    return (
      <span key={each.name} class="joined">
        {button}
        <SensitivityButton />
      </span>
    );
  });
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
