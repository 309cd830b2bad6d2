import type { Breakpoint } from "../api/types";
import { BreakpointDialog } from "../breakpoints/BreakpointDialog";
import { BreakpointToggle } from "../breakpoints/BreakpointToggle";
import {
  type Action,
  breakpointsAt,
  breakpointsOn,
  editBreakpoints,
  isConditional,
  lineBreakpoint,
  toggleBreakpoints,
} from "../state/breakpoints";
import { tensorsByName } from "../state/catalog";
import { orComplain } from "../state/complaints";
import type { Place } from "../text/places";
import { openDialog } from "../widgets/Dialog";
import type { MenuItem } from "../widgets/Menu";

const BYSTANDERS = new Set(["gradient", "weight", "weight_gradient", "buffer", "optimizer"]);

const pausing = (points: Breakpoint[]) => points.filter((point) => point.action === "break");

/** Sets or removes the line's breakpoints, and leaves its log points alone. */
function toggle(place: Place): void {
  const present = pausing(breakpointsAt(place));
  void orComplain(editBreakpoints(present.length ? { remove: present } : { add: [lineBreakpoint(place)] }));
}

export function LineToggle({ place }: { place: Place }) {
  const points = breakpointsAt(place);
  const breaks = pausing(points);
  return (
    <BreakpointToggle
      label={`Break on line ${place.line}`}
      focusable
      checked={breaks.length > 0 || (points.length > 0 && "mixed")}
      conditional={breaks.length > 0 && breaks.every(isConditional)}
      onToggle={() => toggle(place)}
    />
  );
}

export function lineMenu(place: Place): MenuItem[] {
  const points = breakpointsAt(place);
  const logs = points.filter((point) => point.action === "log");
  const edit = (action: Action) => () => openDialog(<BreakpointDialog point={lineBreakpoint(place, action)} />);
  return [
    { label: pausing(points).length ? "Remove breakpoint" : "Break here", run: () => toggle(place) },
    { label: "Conditional breakpoint…", run: edit("break") },
    { label: "Log point…", run: edit("log") },
    ...(logs.length
      ? [{ label: "Remove log point", run: () => void orComplain(editBreakpoints({ remove: logs })) }]
      : []),
  ];
}

/** TensorFlow's stock client runs no Python line, so there a line's circle stands for the tensors that it computes. */
export function TensorsToggle({ line, tensors }: { line: number; tensors: readonly string[] }) {
  const isSet = (name: string) => breakpointsOn.value.break.has(name);
  const computed = tensors.filter((name) => !BYSTANDERS.has(tensorsByName.value.get(name)?.kind ?? ""));
  const targets = computed.length ? computed : tensors;
  return (
    <BreakpointToggle
      label={`Break on line ${line}`}
      focusable
      checked={tensors.some(isSet) && (targets.every(isSet) || "mixed")}
      onToggle={() => toggleBreakpoints(tensors.some(isSet) ? tensors : targets)}
    />
  );
}
