import { computed, signal } from "@preact/signals";
import { useState } from "preact/hooks";
import { BreakpointToggle } from "../breakpoints/BreakpointToggle";
import { breakpointsOn } from "../state/breakpoints";
import { tensors } from "../state/catalog";
import { openBeside, openInViewer, select, selected, view } from "../state/selection";
import { hasLayers, isSaved, program } from "../state/session";
import { clamp } from "../text/numbers";
import { Button } from "../widgets/Button";
import { openMenu } from "../widgets/Menu";
import { VirtualList } from "../widgets/VirtualList";
import { asRegex, filtered, filterText, isSearching } from "./filtered";
import { type Folds, setOpen, useUnfoldTo } from "./folds";
import { buildTree, countUnder, flatten, type ScopeNode } from "./scopes";
import { checkedState, TreeRow, toggleNode } from "./TreeRow";
import { menuFor } from "./tensorMenu";

const ROW_PIXELS = 22;
const ALL_OPEN_UP_TO = 24;
const LAYERS_OPEN_UP_TO = 1000;

const plainFolds: Folds = signal(new Map());
// A filter shows all that it finds, and leaves the scopes of the whole tree as they were.
const filteredFolds: Folds = signal(new Map());

const filtering = computed(() => filtered.value.rows !== tensors.value);
const folds = computed(() => (filtering.value ? filteredFolds : plainFolds));
const tree = computed(() => buildTree(filtered.value.rows, hasLayers.value));
const rows = computed(() => flatten(tree.value.root, isOpen));
const breakpointCounts = computed(() => countUnder(tree.value, breakpointsOn.value.break.keys()));
const canBreak = computed(() => !!program.value?.capabilities.can_pause);

function isOpen(node: ScopeNode): boolean {
  const total = tensors.value.length;
  const atFirst = hasLayers.value ? node.holdsLayers && total <= LAYERS_OPEN_UP_TO : total <= ALL_OPEN_UP_TO;
  return folds.value.value.get(node.path) ?? (filtering.value || atFirst);
}

const fold = (node: ScopeNode) => setOpen(folds.value, [node], !isOpen(node));
const breakpointsUnder = (node: ScopeNode) => breakpointCounts.value.get(node) ?? 0;

export function TensorTree() {
  // The keyboard can rest on a scope, which cannot be selected. A new selection takes the keyboard with it.
  const [resting, setResting] = useState<{ path: string; selection: string | null } | null>(null);
  const activePath = resting?.selection === selected.value ? resting.path : selected.value;
  const shown = rows.value;
  const active = shown.findIndex((node) => node.path === activePath);
  useUnfoldTo(selected.value, tree.value, folds.value);

  const moveTo = (node: ScopeNode | null | undefined) => {
    if (!node?.parent) return;
    if (node.tensor) select(node.path);
    setResting({ path: node.path, selection: selected.value });
  };
  const choose = (node: ScopeNode, event: MouseEvent) => {
    if (node.tensor && (event.ctrlKey || event.metaKey)) return openBeside(node.path);
    if (!node.tensor) fold(node);
    else if (view.value !== "Graph") openInViewer(node.path);
    moveTo(node);
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const node = shown[active];
    const unfolded = !!node?.children.length && isOpen(node);
    const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: 15, PageUp: -15, Home: -shown.length, End: shown.length };
    const move = moves[event.key as keyof typeof moves];
    if (move) moveTo(shown[clamp(active + move, 0, shown.length - 1)]);
    else if (!node) return;
    else if (event.key === (unfolded ? "ArrowLeft" : "ArrowRight")) fold(node);
    else if (event.key === "ArrowRight") moveTo(node.children[0]);
    else if (event.key === "ArrowLeft") moveTo(node.parent);
    else if (event.key === " " && canBreak.value) toggleNode(node, breakpointsUnder(node));
    else if (event.key === "Enter") openMenu(event, node.path, menuFor(node), document.getElementById(`row-${active}`));
    else return;
    event.preventDefault();
  };
  const row = (index: number) => {
    const node = shown[index] as ScopeNode;
    return (
      <TreeRow
        key={node.path}
        id={`row-${index}`}
        node={node}
        open={isOpen(node)}
        active={index === active}
        breakpointsUnder={breakpointsUnder(node)}
        canBreak={canBreak.value}
        onFold={() => fold(node)}
        onChoose={(event) => choose(node, event)}
      />
    );
  };
  return (
    <section class="tensor-tree" aria-label="Tensors" aria-busy={isSearching.value}>
      <FilterBar />
      {filtered.value.problem && <p class="hint problem">{filtered.value.problem}</p>}
      {!shown.length && (
        <p class="hint">
          {tensors.value.length
            ? "No name or op type matches the filter."
            : isSaved.value
              ? "This stop lists no tensors."
              : "No tensors yet. They are listed once the program calls its model."}
        </p>
      )}
      <VirtualList
        count={shown.length}
        rowHeight={ROW_PIXELS}
        row={row}
        reveal={{ index: active, key: activePath }}
        attributes={{
          role: "tree",
          tabIndex: 0,
          "aria-label": "Tensors",
          "aria-activedescendant": active < 0 ? undefined : `row-${active}`,
          onKeyDown,
        }}
      />
    </section>
  );
}

function FilterBar() {
  const { root } = tree.value;
  const onInput = (event: Event) => {
    filterText.value = (event.currentTarget as HTMLInputElement).value;
    filteredFolds.value = new Map();
  };
  const toggleRegex = () => {
    asRegex.value = !asRegex.value;
  };
  return (
    <header>
      {canBreak.value && (
        <BreakpointToggle
          label="Break on all listed tensors"
          focusable
          disabled={isSearching.value}
          checked={checkedState(root, breakpointsUnder(root))}
          onToggle={() => toggleNode(root, breakpointsUnder(root))}
        />
      )}
      <input
        id="tensor-filter"
        class="grow"
        type="search"
        aria-label="Filter"
        placeholder="Filter by name or op type"
        title="Start with op: to match op types only"
        autocomplete="off"
        spellcheck={false}
        value={filterText.value}
        onInput={onInput}
      />
      <Button kind="quiet" label="Regular expression" pressed={asRegex.value} onClick={toggleRegex}>
        .*
      </Button>
    </header>
  );
}
