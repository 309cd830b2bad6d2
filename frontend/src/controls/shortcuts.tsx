import { toggleBreakpoints } from "../state/breakpoints";
import { offeredViews, selectedTensor, VIEWS, view, widened } from "../state/selection";
import { isSaved } from "../state/session";
import { Dialog, dialog, openDialog } from "../widgets/Dialog";
import { LINE_ACTIONS, RUN_ACTIONS, run } from "./actions";

interface Shortcut {
  keys: readonly string[];
  name: string;
  act: () => void;
}

const SHORTCUTS: readonly Shortcut[] = [
  ...[...RUN_ACTIONS, ...LINE_ACTIONS]
    .filter(({ keys }) => keys.length)
    .map(({ keys, name, action, enabled }) => ({
      keys,
      name,
      act: () => enabled.value && run({ action }),
    })),
  {
    keys: ["b", "F9"],
    name: "Toggle a breakpoint on the selected tensor",
    act: () => selectedTensor.value !== null && !isSaved.value && toggleBreakpoints([selectedTensor.value]),
  },
  { keys: ["/"], name: "Filter the tensors", act: () => document.getElementById("tensor-filter")?.focus() },
  ...VIEWS.map((name, at) => ({
    keys: [String(at + 1)],
    name: name === "About" ? "About a saved stop" : `${name} view`,
    act: () => {
      if (offeredViews.value.includes(name)) view.value = name;
    },
  })),
  {
    keys: ["f"],
    name: "Hide or show the side panes",
    act: () => {
      widened.value = !widened.value;
    },
  },
  { keys: ["?"], name: "This list", act: showShortcuts },
];

export function listenForShortcuts(): void {
  window.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented || dialog.value) return;
    const typing = (event.target as Element).matches("select, input:not([type=range], [type=checkbox])");
    const shortcut = SHORTCUTS.find(({ keys }) => keys.includes(event.key));
    if (!shortcut || (typing && event.key.length === 1)) return;
    event.preventDefault();
    shortcut.act();
  });
}

export function showShortcuts(): void {
  openDialog(
    <Dialog title="Keyboard shortcuts">
      <table class="shortcuts">
        <tbody>
          {SHORTCUTS.map(({ keys, name }) => (
            <tr key={name}>
              <td>
                {keys.map((key) => (
                  <kbd key={key}>{key}</kbd>
                ))}
              </td>
              <td>{name}</td>
            </tr>
          ))}
        </tbody>
      </table>
      <p class="muted">
        Arrow keys move in the tensor list and the number grid. In the list, Space toggles a breakpoint and Enter opens
        the menu.
      </p>
    </Dialog>,
  );
}
