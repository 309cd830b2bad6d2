import { useState } from "preact/hooks";
import { unpack } from "../api/cells";
import { post } from "../api/client";
import { spell } from "../expressions/completion";
import { ExpressionInput } from "../expressions/ExpressionInput";
import { orComplain } from "../state/complaints";
import { shownFrame } from "../state/selection";
import { program } from "../state/session";
import { Button } from "../widgets/Button";
import { Dialog, openDialog } from "../widgets/Dialog";
import { indexText, type Scene, useQuery } from "./scene";

interface Props {
  scene: Scene;
  drawable: boolean;
  whyNotEditable: string | null;
}

/** The selected element with all its digits, and the way to change it. */
export function ElementBar({ scene: { subject, name, sample, slicing, cursor }, drawable, whyNotEditable }: Props) {
  const element = useQuery(
    subject,
    cursor && drawable ? { sample: sample.id, slicing, query: { type: "window", index: [...cursor] } } : null,
  ).value;
  const query = element?.request.query;
  const text =
    element?.array &&
    query?.type === "window" &&
    `${indexText(element.request.slicing ?? "", query.index)} = ${unpack(element.array).exact(0)}`;
  const stop = program.value?.stop?.id;
  const edit = () => {
    const start = cursor?.length ? indexText(slicing, cursor) : slicing;
    if (stop !== undefined) openDialog(<SetValueDialog tensor={name} stop={stop} sample={sample.id} start={start} />);
  };
  const lastEdit = program.value?.last_edit;
  const isLastEdited = [`${name}[`, `${name} = `].some((start) => lastEdit?.startsWith(start));
  const lastEditId = program.value?.last_edit_id;
  const undo = (event: MouseEvent) => {
    // By the second click of a double click, the button may stand for the edit before.
    if (stop === undefined || event.detail > 1) return;
    void orComplain(post("undo", { stop, edit: lastEditId }, program.value?.id));
  };
  return (
    <div class="bar wrapping element-bar">
      {text && (
        <output class="clipped" aria-label="Selected element" title={text}>
          {text}
        </output>
      )}
      <span class="grow clipped muted reason" title={whyNotEditable ?? undefined}>
        {whyNotEditable}
      </span>
      {isLastEdited && (
        <Button icon="undo" title={`Undo ${lastEdit}`} onClick={undo}>
          Undo
        </Button>
      )}
      <Button icon="edit" title={whyNotEditable ?? undefined} disabled={whyNotEditable !== null} onClick={edit}>
        Set value
      </Button>
    </div>
  );
}

function SetValueDialog({
  tensor,
  stop,
  sample,
  start,
}: {
  tensor: string;
  stop: number;
  sample: number;
  start: string;
}) {
  const [slicing, setSlicing] = useState(start);
  const [value, setValue] = useState("");
  const assign = () =>
    post("assign", { stop, tensor, slicing, value, sample, frame: shownFrame.value }, program.value?.id);
  return (
    <Dialog title={`Set the value of ${tensor}`} submit={{ label: "Assign", run: assign }}>
      <div class="form-row">
        <span>New value</span>
        <ExpressionInput
          label="New value"
          placeholder={`0, or ${spell(tensor)} * 0.5`}
          value={value}
          onInput={setValue}
        />
      </div>
      <div class="form-row">
        <span>At</span>
        <input
          type="text"
          class="grow"
          aria-label="Slice to set"
          placeholder="The whole tensor"
          spellcheck={false}
          value={slicing}
          onInput={(event) => setSlicing(event.currentTarget.value)}
        />
      </div>
      <p class="muted">
        Training goes on with the new value. The edit is written to the Log, and can be undone until then.
      </p>
    </Dialog>
  );
}
