import { computed, signal } from "@preact/signals";
import type { TensorRow } from "../api/types";
import { tensors } from "../state/catalog";
import { hasLayers } from "../state/session";
import type { Folds } from "../tree/folds";
import { buildTree, type ScopeNode, scopesAbove } from "../tree/scopes";
import { layOutScope, PAGE_SIZE, type Unfolding } from "./layout";
import { linksByScope } from "./links";

// Our own client knows the data flow between layers. These would only stand beside it, unconnected.
const OFF_THE_FLOW = new Set<TensorRow["kind"]>([
  "gradient",
  "weight_gradient",
  "optimizer",
  "point",
  "origin",
  "attention",
]);
const LAYERS_OPEN_UP_TO = 120;

const chosenDevice = signal("");
const folds: Folds = signal(new Map());
const pages = signal<ReadonlyMap<string, number>>(new Map());
const cache: Unfolding["cache"] = new Map();

const rows = computed(() =>
  hasLayers.value ? tensors.value.filter((row) => !OFF_THE_FLOW.has(row.kind)) : tensors.value,
);

export const devices = computed(() => [...new Set(rows.value.map((row) => row.device))].filter(Boolean));
export const device = computed(() =>
  devices.value.includes(chosenDevice.value) ? chosenDevice.value : (devices.value[0] ?? ""),
);
/** A tensor that names no device is drawn on each. */
export const tree = computed(() =>
  buildTree(
    rows.value.filter((row) => !row.device || row.device === device.value),
    hasLayers.value,
  ),
);
const links = computed(() => linksByScope(tree.value));
export const interior = computed(() =>
  layOutScope(tree.value.root, {
    links: links.value,
    isOpen,
    pageOf: (node) => pages.value.get(node.path) ?? 0,
    cache,
  }),
);

export function isOpen(node: ScopeNode): boolean {
  const alone = node.parent?.children.length === 1 && !node.tensor;
  const showsLayers = hasLayers.value && node.holdsLayers && tree.value.root.size <= LAYERS_OPEN_UP_TO;
  return folds.value.get(node.path) ?? (alone || showsLayers);
}

export function chooseDevice(name: string): void {
  chosenDevice.value = name;
}

export function fold(node: ScopeNode): void {
  folds.value = new Map(folds.value).set(node.path, !isOpen(node));
}

export function foldAll(): void {
  folds.value = new Map();
}

export function turnTo(scope: ScopeNode, page: number): void {
  pages.value = new Map(pages.value).set(scope.path, page);
}

/** Changes device, opens scopes and turns pages until the tensor is drawn. False if the graph does not have it. */
export function unfoldTo(name: string): boolean {
  const row = rows.value.find((each) => each.name === name);
  if (row?.device) chooseDevice(row.device);
  const node = tree.value.byPath.get(name);
  if (!node) return false;
  for (const each of [node, ...scopesAbove(node)]) {
    const scope = each.parent as ScopeNode;
    const page = Math.floor(scope.children.indexOf(each) / PAGE_SIZE);
    if (page !== (pages.value.get(scope.path) ?? 0)) turnTo(scope, page);
    if (each !== node && !isOpen(each)) fold(each);
  }
  return true;
}
