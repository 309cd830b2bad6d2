import type { ReadonlySignal } from "@preact/signals";
import type { Command } from "../api/types";
import { canPause, canResume, command, controllable } from "../state/commands";
import { orComplain } from "../state/complaints";
import type { IconName } from "../widgets/Icon";

export interface RunAction {
  name: string;
  action: Command["action"];
  icon: IconName;
  keys: readonly string[];
  meaning: string;
  enabled: ReadonlySignal<boolean>;
}

/** The toolbar's buttons and their shortcuts. Detach has none, because it cannot be undone. */
export const RUN_ACTIONS: readonly RunAction[] = [
  {
    name: "Continue",
    action: "continue",
    icon: "play",
    keys: ["c", "F8"],
    meaning: "Run to the next breakpoint",
    enabled: canResume,
  },
  {
    name: "Step",
    action: "step",
    icon: "step",
    keys: ["s", "F10"],
    meaning: "Run to the next breakpoint, or the start of the next step or evaluation batch",
    enabled: canResume,
  },
  {
    name: "Next step",
    action: "next_step",
    icon: "next",
    keys: ["n"],
    meaning: "Run to the start of the next step, past any breakpoints and evaluation",
    enabled: canResume,
  },
  {
    name: "Pause",
    action: "pause",
    icon: "pause",
    keys: ["p"],
    meaning: "Stop as soon as possible",
    enabled: canPause,
  },
  {
    name: "Run until NaN",
    action: "until_nonfinite",
    icon: "target",
    keys: ["r"],
    meaning: "Run until a NaN or Inf appears, and show where it was born",
    enabled: controllable,
  },
  {
    name: "Detach",
    action: "detach",
    icon: "eject",
    keys: [],
    meaning: "Let the program run on without the debugger",
    enabled: controllable,
  },
];

export function run(asked: Omit<Command, "stop">): void {
  void orComplain(command(asked));
}
