import type { Signal } from "@preact/signals";
import { useLayoutEffect, useRef } from "preact/hooks";
import { type ScopeNode, type ScopeTree, scopesAbove } from "./scopes";

/** Which scopes the user has opened or closed, by path. */
export type Folds = Signal<ReadonlyMap<string, boolean>>;

export function setOpen(folds: Folds, nodes: readonly ScopeNode[], open: boolean): void {
  folds.value = new Map([...folds.value, ...nodes.map((node) => [node.path, open] as const)]);
}

/** Opens the scopes around a tensor once, when it becomes the one to show. The user may close them again. */
export function useUnfoldTo(name: string | null, tree: ScopeTree, folds: Folds): void {
  const done = useRef<string | null>(null);
  useLayoutEffect(() => {
    const node = name === null ? undefined : tree.byPath.get(name);
    if (!node || done.current === name) return;
    done.current = name;
    const closed = scopesAbove(node).filter((scope) => !folds.value.get(scope.path));
    if (closed.length) setOpen(folds, closed, true);
  }, [name, tree, folds]);
}
