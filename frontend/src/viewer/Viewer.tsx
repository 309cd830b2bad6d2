import { tensors, tensorsByName } from "../state/catalog";
import { beside, isComputed, selected } from "../state/selection";
import { isSaved, program } from "../state/session";
import { Empty } from "../widgets/Empty";
import { Pane } from "./Pane";

export function Viewer() {
  // A stop can name a tensor a moment before the list that has it arrives.
  const isKnown = (name: string | null): name is string =>
    name !== null && (tensorsByName.value.has(name) || isComputed(name) || name === program.value?.last_stop?.tensor);
  const names = [...new Set([selected.value, ...beside.value])].filter(isKnown);
  if (!names.length && (isSaved.value || program.value?.status === "failed")) {
    return (
      <Empty title="No tensor is selected">
        <p>
          {tensors.value.length ? "Click a tensor in the list to see its value." : "There are none to choose from."}
        </p>
      </Empty>
    );
  }
  if (!names.length) {
    return (
      <Empty title="No tensor is selected">
        <ul>
          <li>
            <b>Run until NaN</b> trains on, and stops at the line where a NaN or Inf is born.
          </li>
          <li>
            Click the circle beside a line or a tensor, and press <b>Continue</b> to stop there.
          </li>
          <li>
            Open <b>Live</b> to watch activations move, or <b>Health</b> to check each layer.
          </li>
        </ul>
      </Empty>
    );
  }
  return (
    <div class="panes">
      {names.map((name) => (
        <Pane key={name} name={name} compact={names.length > 1} />
      ))}
    </div>
  );
}
