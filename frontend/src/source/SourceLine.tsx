import { openInViewer, select, view } from "../state/selection";
import { counted } from "../text/numbers";
import { openMenu } from "../widgets/Menu";
import { Code } from "./Code";
import type { Piece } from "./highlight";
import { LineToggle, lineMenu, TensorsToggle } from "./LineToggle";

const MOST_LISTED = 200;

interface Props {
  file: string;
  number: number;
  pieces: readonly Piece[];
  tensors: readonly string[];
  /** What the circle in its gutter breaks on. */
  circle: "line" | "tensors" | null;
  /** The line that the selection, a frame or a link points at. */
  pointed: boolean;
  /** The line of the stop. */
  stopped: boolean;
}

export function SourceLine({ file, number, pieces, tensors, circle, pointed, stopped }: Props) {
  const place = { file, line: number };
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
      onContextMenu={(event) => circle === "line" && openMenu(event, `Line ${number}`, lineMenu(place))}
    >
      <span class="gutter">
        {circle === "line" && <LineToggle place={place} />}
        {circle === "tensors" && <TensorsToggle line={number} tensors={tensors} />}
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
