import type { ScopeNode, ScopeTree } from "../tree/scopes";

/** Data that flows from one child of a scope, or from something inside it, to another. */
export type Link = readonly [from: ScopeNode, to: ScopeNode];

/** Files each edge under the innermost scope that holds both its ends, once for each pair of children. */
export function linksByScope({ byPath }: ScopeTree): Map<ScopeNode, Link[]> {
  const links = new Map<ScopeNode, Link[]>();
  const feeders = new Map<ScopeNode, Set<ScopeNode>>();
  for (const consumer of byPath.values()) {
    for (const input of consumer.tensor?.inputs ?? []) {
      const producer = byPath.get(input);
      const link = producer && siblingsAbove(producer, consumer);
      if (!link) continue;
      const [from, to] = link;
      const known = feeders.get(to) ?? new Set();
      if (known.has(from)) continue;
      feeders.set(to, known.add(from));
      const scope = to.parent as ScopeNode;
      const filed = links.get(scope) ?? [];
      links.set(scope, filed);
      filed.push(link);
    }
  }
  return links;
}

/** Null if one holds the other. */
function siblingsAbove(one: ScopeNode, other: ScopeNode): Link | null {
  let [from, to] = [one, other];
  while (from !== to && from.parent !== to.parent) {
    if (from.depth >= to.depth) from = from.parent as ScopeNode;
    else to = to.parent as ScopeNode;
  }
  return from === to ? null : [from, to];
}
