import { BreakpointToggle } from "../breakpoints/BreakpointToggle";
import { breakpointsOn, toggleBreakpoints } from "../state/breakpoints";
import { tensorsByName } from "../state/catalog";
import { openInViewer, select, view } from "../state/selection";
import { counted } from "../text/numbers";
import { openMenu } from "../widgets/Menu";
import { Code } from "./Code";
import type { Piece } from "./highlight";

const MOST_LISTED = 200;
const BYSTANDERS = new Set(["gradient", "weight", "weight_gradient", "buffer", "optimizer"]);

interface Props {
  number: number;
  pieces: readonly Piece[];
  tensors: readonly string[];
  canBreak: boolean;
  /** The line that the selection, a frame or a link points at. */
  pointed: boolean;
  /** The line of the stop. */
  stopped: boolean;
}

/** A layer's weights and gradients share its line, but a breakpoint there is meant for what the line computes. */
function computedAmong(names: readonly string[]): readonly string[] {
  const computed = names.filter((name) => !BYSTANDERS.has(tensorsByName.value.get(name)?.kind ?? ""));
  return computed.length ? computed : names;
}

export function SourceLine({ number, pieces, tensors, canBreak, pointed, stopped }: Props) {
  const isSet = (name: string) => breakpointsOn.value.break.has(name);
  const targets = computedAmong(tensors);
  const list = (event: MouseEvent) => {
    const open = view.value === "Graph" ? select : openInViewer;
    const items = tensors.slice(0, MOST_LISTED).map((name) => ({ label: name, run: () => open(name) }));
    const more = tensors.length > MOST_LISTED ? `, the first ${MOST_LISTED}` : "";
    openMenu(event, `Tensors of line ${number}${more}`, items);
  };
  return (
    <div
      class={`source-line ${stopped ? "stopped" : ""}`}
      role="listitem"
      aria-label={`Line ${number}`}
      aria-current={pointed ? "location" : undefined}
    >
      <span class="gutter">
        {canBreak && tensors.length > 0 && (
          <BreakpointToggle
            label={`Break on line ${number}`}
            focusable
            checked={tensors.some(isSet) && (targets.every(isSet) || "mixed")}
            onToggle={() => toggleBreakpoints(tensors.some(isSet) ? tensors : targets)}
          />
        )}
        <span class="line-number">{number}</span>
        <span class="line-tensors">
          {tensors.length > 0 && (
            <button
              type="button"
              aria-haspopup="menu"
              aria-label={`${counted(tensors.length, "tensor")} on line ${number}`}
              title={`${counted(tensors.length, "tensor")} on this line`}
              onClick={list}
            >
              {tensors.length > 99 ? "99+" : tensors.length}
            </button>
          )}
        </span>
      </span>
      <Code pieces={pieces} />
    </div>
  );
}
