import type { TensorRow } from "../api/types";

/** A name can be a tensor, a scope, or both: `fc` is a layer's output, and holds `fc.weight`. */
export interface ScopeNode {
  path: string;
  label: string;
  depth: number;
  parent: ScopeNode | null;
  children: ScopeNode[];
  tensor: TensorRow | null;
  /** The tensors here and below. */
  size: number;
  /** Whether something below is a layer's output or the like, and not just a weight or a gradient. */
  holdsLayers: boolean;
}

export interface ScopeTree {
  root: ScopeNode;
  byPath: ReadonlyMap<string, ScopeNode>;
}

const LAYER_KINDS = new Set<TensorRow["kind"]>(["input", "activation", "loss", "watch", "point", "array", "origin"]);

function emptyNode(path: string, label: string, parent: ScopeNode | null): ScopeNode {
  const depth = parent ? parent.depth + 1 : -1;
  return { path, label, depth, parent, children: [], tensor: null, size: 0, holdsLayers: false };
}

/** Scopes end at `/`, and with `dotted` also at `.`. Children keep the order of the rows. */
export function buildTree(rows: readonly TensorRow[], dotted: boolean): ScopeTree {
  const root = emptyNode("", "", null);
  const byPath = new Map<string, ScopeNode>();
  const nodeFor = (path: string): ScopeNode => {
    const known = byPath.get(path);
    if (known) return known;
    const cut = Math.max(path.lastIndexOf("/"), dotted ? path.lastIndexOf(".") : -1);
    const nested = cut > 0 && cut < path.length - 1;
    const parent = nested ? nodeFor(path.slice(0, cut)) : root;
    const node = emptyNode(path, nested ? path.slice(cut + 1) : path, parent);
    parent.children.push(node);
    byPath.set(path, node);
    return node;
  };
  // Layers go first: weights are often listed before anything has run, in an order that says little.
  const isLayer = (row: TensorRow) => LAYER_KINDS.has(row.kind);
  const leads = (row: TensorRow) => dotted && isLayer(row) && row.kind !== "point" && row.kind !== "origin";
  const layers = rows.filter(leads);
  // During the first step, those that have a shape have run, so they come before those that have none.
  for (const row of [...layers.filter((layer) => layer.shape), ...layers]) nodeFor(row.name);
  for (const row of rows) {
    const node = nodeFor(row.name);
    node.tensor = row;
    node.size++;
    for (let above = node.parent; above; above = above.parent) {
      above.size++;
      above.holdsLayers ||= isLayer(row);
    }
  }
  return { root, byPath };
}

/** The nodes on screen, top to bottom. */
export function flatten(root: ScopeNode, isOpen: (node: ScopeNode) => boolean): ScopeNode[] {
  const rows: ScopeNode[] = [];
  const add = (node: ScopeNode) => {
    rows.push(node);
    if (node.children.length && isOpen(node)) node.children.forEach(add);
  };
  root.children.forEach(add);
  return rows;
}

export function namesUnder(node: ScopeNode): string[] {
  return [node, ...flatten(node, () => true)].flatMap((each) => (each.tensor ? [each.tensor.name] : []));
}

/** Innermost first, without the root. */
export function scopesAbove(node: ScopeNode | undefined): ScopeNode[] {
  return node?.parent?.parent ? [node.parent, ...scopesAbove(node.parent)] : [];
}

/** For each node, how many of the named tensors it is or holds. */
export function countUnder({ byPath }: ScopeTree, names: Iterable<string>): Map<ScopeNode, number> {
  const counts = new Map<ScopeNode, number>();
  for (const name of names) {
    const named = byPath.get(name);
    for (let node = named?.tensor ? named : null; node; node = node.parent) {
      counts.set(node, (counts.get(node) ?? 0) + 1);
    }
  }
  return counts;
}
