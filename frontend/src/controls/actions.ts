import type { ReadonlySignal } from "@preact/signals";
import type { Command } from "../api/types";
import { canFindSpikes, canPause, canResume, canStep, command, controllable } from "../state/commands";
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
    name: "Run until spike",
    action: "until_spike",
    icon: "spike",
    keys: ["k"],
    meaning: "Run until the loss or the gradient norm spikes, diverges or is no longer finite, and show why",
    enabled: canFindSpikes,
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

/** These are in the source's header. */
export const LINE_ACTIONS: readonly RunAction[] = [
  {
    name: "Step over",
    action: "step_over",
    icon: "over",
    keys: ["o"],
    meaning: "Run to the next line of this function",
    enabled: canStep,
  },
  {
    name: "Step into",
    action: "step_into",
    icon: "into",
    keys: ["i"],
    meaning: "Run to the next line, also in a function that this one calls",
    enabled: canStep,
  },
  {
    name: "Step out",
    action: "step_out",
    icon: "out",
    keys: ["u"],
    meaning: "Run to the next line of the function that has called this one",
    enabled: canStep,
  },
];

export function titleOf({ meaning, keys }: RunAction): string {
  return keys.length ? `${meaning} (${keys.join(" or ")})` : meaning;
}

export function run(asked: Omit<Command, "stop">): void {
  void orComplain(command(asked));
}
