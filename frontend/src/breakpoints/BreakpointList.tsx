import { computed } from "@preact/signals";
import { post } from "../api/client";
import type { Breakpoint } from "../api/types";
import { type Action, breakpoints, editBreakpoints, placeName, plainBreakpoint } from "../state/breakpoints";
import { tensorsByName } from "../state/catalog";
import { orComplain } from "../state/complaints";
import { openInViewer, visit } from "../state/selection";
import { program } from "../state/session";
import { Button } from "../widgets/Button";
import { openDialog } from "../widgets/Dialog";
import { Checkbox } from "../widgets/fields";
import { openMenu } from "../widgets/Menu";
import { Panel } from "../widgets/Panel";
import { VirtualList } from "../widgets/VirtualList";
import { BreakpointDialog } from "./BreakpointDialog";

const canPause = computed(() => !!program.value?.capabilities.can_pause);
const edit = (point: Breakpoint) => openDialog(<BreakpointDialog point={point} />);
const remove = (points: readonly Breakpoint[]) => void orComplain(editBreakpoints({ remove: [...points] }));

function openAddMenu(event: MouseEvent): void {
  const add = (action: Action) => () => edit(plainBreakpoint("", action));
  openMenu(event, "Add", [
    { label: "Conditional breakpoint…", run: add("break") },
    { label: "Log point…", run: add("log") },
  ]);
}

export function BreakpointList() {
  if (!canPause.value) return null;
  const points = breakpoints.value;
  const actions = (
    <>
      <Button kind="quiet" icon="plus" label="Add a breakpoint" opensMenu onClick={openAddMenu} />
      <Button
        kind="quiet"
        icon="close"
        label="Remove all breakpoints"
        disabled={!points.length}
        onClick={() => remove(points)}
      />
    </>
  );
  const row = (index: number) => {
    const point = points[index] as Breakpoint;
    return <Row key={JSON.stringify(point)} point={point} />;
  };
  return (
    <Panel title="Breakpoints" badge={points.length} actions={actions}>
      <ExceptionSwitch />
      {points.length ? (
        <VirtualList count={points.length} rowHeight={22} row={row} attributes={{ role: "list" }} />
      ) : (
        <p class="hint">Click the circle beside a tensor or a source line. Right-click either for more.</p>
      )}
    </Panel>
  );
}

function ExceptionSwitch() {
  const shown = program.value;
  if (!shown?.capabilities.stops_on_exceptions) return null;
  return (
    <div class="bar">
      <Checkbox
        label="Stop on exceptions"
        title="Pause at an exception that nothing catches, with its tensors still there. It also holds for the script's next run."
        checked={shown.on_exception}
        onChange={(on) => void orComplain(post("stop_on_exceptions", { on }, shown.id))}
      />
    </div>
  );
}

function Row({ point }: { point: Breakpoint }) {
  const { tensor, action, condition, from_hit, message } = point;
  const name = placeName(point);
  const terms = [action === "log" && message, condition && `if ${condition}`, from_hit > 1 && `from hit ${from_hit}`];
  const text = terms.filter(Boolean).join(", ");
  return (
    <div
      class="row breakpoint"
      role="listitem"
      title={`${point.file ? `${point.file}:${point.line}` : tensor} ${text}`}
    >
      {action === "break" ? <i class="light failed" /> : <span class="tag">{action === "log" ? "log" : "rec"}</span>}
      <button
        type="button"
        class="name clipped"
        disabled={!point.file && !tensorsByName.value.has(tensor)}
        onClick={() => (point.file ? visit(point) : openInViewer(tensor))}
      >
        {name}
      </button>
      <code class="op clipped">{text}</code>
      <Button kind="quiet" icon="edit" label={`Edit ${name}`} onClick={() => edit(point)} />
      <Button kind="quiet" icon="close" label={`Remove ${name}`} onClick={() => remove([point])} />
    </div>
  );
}
