import { signal } from "@preact/signals";
import { useState } from "preact/hooks";
import { post } from "../api/client";
import { type Listing, VARIABLES_PAGE, type Variable } from "../api/types";
import { HealthPill } from "../drawing/legends";
import { orComplain } from "../state/complaints";
import { useFetched } from "../state/fetched";
import { computedName, openBeside, openInViewer, selected, shownFrame } from "../state/selection";
import { aboutProgram, program } from "../state/session";
import { setWatches } from "../state/watches";
import { count } from "../text/numbers";
import { placeText } from "../text/places";
import { shapeText, shortDtype } from "../text/tensors";
import { Button } from "../widgets/Button";
import { Icon } from "../widgets/Icon";
import { openMenu } from "../widgets/Menu";
import { Panel } from "../widgets/Panel";

const INDENT_PIXELS = 11;

/** Kept by path, so that `self` stays open from one stop to the next. */
const unfolded = signal<ReadonlySet<string>>(new Set());

export function LocalsPanel() {
  const shown = program.value;
  // A program that has exited will never have frames again, so the tensor list gets the room.
  if (!shown?.capabilities.has_variables || ["ended", "failed"].includes(shown.status)) return null;
  const line = shown.stop?.stack[shownFrame.value];
  return (
    <Panel title="Locals" note={line ? `${line.function} · ${placeText(line)}` : ""}>
      {line ? (
        <div class="locals" role="list">
          <Page path="" start={0} depth={0} />
        </div>
      ) : (
        <p class="hint">
          {shown.stop ? "This stop has no frames." : "A frame's variables can be read while the program is paused."}
        </p>
      )}
    </Panel>
  );
}

/** Asks for one page of variables. Nothing is read from the program until its owner is unfolded. */
export function wantedVariables(path: string, start: number) {
  const [stop, frame] = [program.value?.stop, shownFrame.value];
  const line = stop?.stack[frame];
  if (!stop || !line || !program.value?.capabilities.has_variables) return null;
  return aboutProgram<Listing>(
    JSON.stringify([line.file, line.function, frame, path, start]),
    (shown) => `${stop.id}:${shown.log_version}`,
    (program) => post("variables", { stop: stop.id, frame, path, start }, program),
  );
}

function Page({ path, start, depth }: { path: string; start: number; depth: number }) {
  const { value: listing, error, busy } = useFetched(wantedVariables(path, start));
  const [goesOn, setGoesOn] = useState(false);
  const indent = { paddingLeft: `${depth * INDENT_PIXELS + 19}px` };
  const note = error ?? (start ? "" : listing?.note || (listing?.total === 0 ? "No variables yet." : ""));
  const left = (listing?.total ?? 0) - start - VARIABLES_PAGE;
  return (
    <div role="none" aria-busy={busy}>
      {note && (
        <p class="hint" style={depth ? indent : undefined}>
          {note}
        </p>
      )}
      {!error && listing?.variables.map((each) => <Row key={each.step} variable={each} owner={path} depth={depth} />)}
      {left > 0 && goesOn && <Page path={path} start={start + VARIABLES_PAGE} depth={depth} />}
      {left > 0 && !goesOn && (
        <div style={indent}>
          <Button kind="link" onClick={() => setGoesOn(true)}>
            Show more of the other {count(left)}
          </Button>
        </div>
      )}
    </div>
  );
}

function Row({ variable, owner, depth }: { variable: Variable; owner: string; depth: number }) {
  const { name, type, text, dtype, shape, summary, parts } = variable;
  const path = owner + variable.step;
  const viewed = computedName(`$${path}`);
  const isOpen = parts > 0 && unfolded.value.has(path);
  const choose = (event: MouseEvent) => {
    if (shape) (event.ctrlKey || event.metaKey ? openBeside : openInViewer)(viewed);
    else if (parts) unfolded.value = new Set([...unfolded.value, path].filter((each) => each !== path || !isOpen));
  };
  const menu = (event: MouseEvent) =>
    openMenu(event, path, [
      { label: "Open in the viewer", disabled: !shape, run: () => openInViewer(viewed) },
      { label: "Open beside", disabled: !shape, run: () => openBeside(viewed) },
      {
        label: "Add to Watch",
        run: () => void orComplain(setWatches([...(program.value?.watches ?? []), `$${path}`])),
      },
    ]);
  const facts = shape ? `${shortDtype(dtype)}${shapeText(shape, ",")}` : type;
  return (
    <div role="listitem" aria-label={path}>
      <button
        type="button"
        class={`row ${shape || parts ? "" : "plain"}`}
        style={{ paddingLeft: `${depth * INDENT_PIXELS + 3}px` }}
        title={`${path}\n${shape ? `${dtype} ${shapeText(shape)}` : type}\n${text}`.trim()}
        aria-expanded={parts ? isOpen : undefined}
        aria-current={selected.value === viewed}
        onClick={choose}
        onContextMenu={menu}
      >
        <span class="twisty">{parts > 0 && <Icon name={isOpen ? "down" : "right"} />}</span>
        <span class="name clipped">{name}</span>
        <span class={`value clipped ${parts ? "muted" : ""}`}>{text}</span>
        <span class="facts clipped">{facts}</span>
        {summary && <HealthPill summary={summary} />}
      </button>
      {isOpen && (
        <div role="list">
          <Page path={path} start={0} depth={depth + 1} />
        </div>
      )}
    </div>
  );
}
