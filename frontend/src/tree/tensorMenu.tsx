import { BreakpointDialog } from "../breakpoints/BreakpointDialog";
import { run } from "../controls/actions";
import { UntilDialog } from "../controls/ContinueDialogs";
import { spell } from "../expressions/completion";
import { type Action, breakpointsOn, plainBreakpoint, setBreakpoints } from "../state/breakpoints";
import { controllable } from "../state/commands";
import { computedName, openBeside, openInViewer, pinned, togglePin } from "../state/selection";
import { isSaved, program } from "../state/session";
import { counted } from "../text/numbers";
import { openDialog } from "../widgets/Dialog";
import type { MenuItem } from "../widgets/Menu";
import { namesUnder, type ScopeNode } from "./scopes";

/** What the tree and the graph offer for a tensor, a scope, or a name that is both. */
export function menuFor(node: ScopeNode): MenuItem[] {
  const { tensor } = node;
  const hasValue = !!tensor && tensor.kind !== "point";
  const stops = !!program.value?.capabilities.can_pause && tensor?.kind !== "origin";
  const groups = [
    tensor && stops ? breakpointItems(tensor.name, hasValue) : [],
    node.children.length && stops ? scopeItems(namesUnder(node)) : [],
    stops ? runItems(tensor ? [tensor.name] : namesUnder(node), hasValue || !tensor) : [],
    hasValue ? viewItems(tensor.name, tensor.kind === "activation") : [],
  ];
  return groups.flatMap((group) => group.map((item, at) => ({ ...item, divided: at === 0 })));
}

function toggle(names: string[], action: Action, add: string, remove: string): MenuItem {
  const all = names.every((name) => breakpointsOn.value[action].has(name));
  return { label: all ? remove : add, run: () => setBreakpoints(names, !all, action) };
}

function breakpointItems(name: string, hasValue: boolean): MenuItem[] {
  // Each of these adds one more. A condition takes the place of a plain breakpoint, which would always stop first.
  const edit = (action: Action) => () => openDialog(<BreakpointDialog point={plainBreakpoint(name, action)} />);
  return [
    toggle([name], "break", "Break here", "Remove breakpoint"),
    { label: "Conditional breakpoint…", run: edit("break") },
    { label: "Log point…", run: edit("log") },
    ...(hasValue ? [toggle([name], "watch", "Record without pausing", "Stop recording")] : []),
  ];
}

function scopeItems(names: string[]): MenuItem[] {
  const all = `all ${counted(names.length, "tensor")}`;
  return [
    toggle(names, "break", `Break on ${all}`, `Remove breakpoints from ${all}`),
    toggle(names, "watch", `Record ${all}`, `Stop recording ${all}`),
  ];
}

function runItems(tensors: string[], hasValues: boolean): MenuItem[] {
  const disabled = !controllable.value;
  const until = () => openDialog(<UntilDialog tensors={tensors} />);
  return [
    { label: "Continue to here", disabled, run: () => run({ action: "to_tensor", tensors }) },
    ...(hasValues ? [{ label: "Continue until a condition holds…", disabled, run: until }] : []),
  ];
}

function viewItems(name: string, isLayer: boolean): MenuItem[] {
  const pin = { label: pinned.value.includes(name) ? "Unpin from Live" : "Pin to Live", run: () => togglePin(name) };
  return [
    { label: "Open in the viewer", run: () => openInViewer(name) },
    { label: "Open beside", run: () => openBeside(name) },
    ...(isLayer
      ? [{ label: "Open its input beside", run: () => openBeside(computedName(spell(`${name}.input`))) }]
      : []),
    ...(isSaved.value ? [] : [pin]),
  ];
}
