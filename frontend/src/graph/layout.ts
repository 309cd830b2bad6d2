import { Graph, layout } from "@dagrejs/dagre";
import type { Box } from "../drawing/mosaic";
import type { ScopeNode } from "../tree/scopes";
import type { Link } from "./links";

/** The time that dagre takes grows steeply with a graph's size, so a crowded scope is shown a page at a time. */
export const PAGE_SIZE = 80;
const MOST_LINKS = 160;
export const HEADER_PIXELS = 34;
const PADDING = 12;
const PAGER_PIXELS = 26;
const LONGEST_LABEL = 28;

export interface Point {
  x: number;
  y: number;
}

/** A node's box, measured from the corner of the scope around it. */
export interface Placed extends Box {
  node: ScopeNode;
  inside: Interior | null;
}

export interface Interior {
  width: number;
  height: number;
  children: Placed[];
  edges: { link: Link; points: Point[] }[];
  page: number;
  pages: number;
  edgesLeftOut: number;
}

export interface Unfolding {
  links: ReadonlyMap<ScopeNode, readonly Link[]>;
  isOpen: (node: ScopeNode) => boolean;
  pageOf: (node: ScopeNode) => number;
  /** Each scope's last arrangement, so that opening one scope does not lay out the others again. */
  cache: Map<string, { key: string; arrangement: Arrangement }>;
}

interface Arrangement {
  width: number;
  height: number;
  centres: Point[];
  routes: Point[][];
}

export function shortLabel(text: string): string {
  return text.length > LONGEST_LABEL ? `${text.slice(0, 13)}…${text.slice(-14)}` : text;
}

function closedWidth({ label, tensor, children }: ScopeNode): number {
  const text = Math.max(shortLabel(label).length * 7, shortLabel(tensor?.op ?? "").length * 6, 52);
  return text + (children.length ? 44 : 24);
}

/** Lays out each open scope on its own, innermost first. What is closed costs nothing. */
export function layOutScope(scope: ScopeNode, unfolding: Unfolding): Interior {
  const pages = Math.ceil(scope.children.length / PAGE_SIZE);
  const page = Math.max(0, Math.min(unfolding.pageOf(scope), pages - 1));
  const boxes = scope.children.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE).map((node) => {
    const inside = node.children.length && unfolding.isOpen(node) ? layOutScope(node, unfolding) : null;
    return { node, inside, width: inside?.width ?? closedWidth(node), height: inside?.height ?? HEADER_PIXELS };
  });
  const numbers = new Map(boxes.map(({ node }, at) => [node, at]));
  const endsOf = (link: Link) => link.map((node) => numbers.get(node) ?? -1) as [number, number];
  const reach = (link: Link) => Math.abs(endsOf(link)[0] - endsOf(link)[1]);
  const all = (unfolding.links.get(scope) ?? []).filter((link) => link.every((node) => numbers.has(node)));
  const links =
    all.length > MOST_LINKS ? all.toSorted((one, other) => reach(one) - reach(other)).slice(0, MOST_LINKS) : all;

  const problem = [boxes.map(({ width, height }) => ({ width, height })), links.map(endsOf)] as const;
  const key = JSON.stringify(problem);
  const cached = unfolding.cache.get(scope.path);
  const arrangement = cached?.key === key ? cached.arrangement : arrange(...problem);
  unfolding.cache.set(scope.path, { key, arrangement });

  const paged = pages > 1 || links.length < all.length;
  const width = Math.max(arrangement.width + 2 * PADDING, closedWidth(scope), paged ? 300 : 0);
  const left = (width - arrangement.width) / 2;
  const top = (scope.parent ? HEADER_PIXELS : 0) + (paged ? PAGER_PIXELS : 0) + 4;
  const moved = ({ x, y }: Point) => ({ x: x + left, y: y + top });
  return {
    width,
    height: top + arrangement.height + PADDING,
    children: boxes.map((box, at) => {
      const { x, y } = moved(arrangement.centres[at] as Point);
      return { ...box, x: x - box.width / 2, y: y - box.height / 2 };
    }),
    edges: links.map((link, at) => ({ link, points: (arrangement.routes[at] ?? []).map(moved) })),
    page,
    pages,
    edgesLeftOut: all.length - links.length,
  };
}

type Sized = Pick<Box, "width" | "height">;

/** Nodes without edges go in rows underneath. Left to dagre, they would make one very wide rank. */
function arrange(sizes: readonly Sized[], ends: readonly (readonly [number, number])[]): Arrangement {
  const linked = new Set(ends.flat());
  const graph = new Graph().setGraph({ nodesep: 14, ranksep: 26, edgesep: 8, ranker: "tight-tree" });
  for (const at of linked) graph.setNode(`n${at}`, { ...sizes[at] });
  for (const [from, to] of ends) graph.setEdge(`n${from}`, `n${to}`, {});
  if (linked.size) layout(graph);
  const routes: Point[][] = ends.map(([from, to]) => graph.edge(`n${from}`, `n${to}`).points);
  let width = Math.max(linked.size ? graph.graph().width : 0, ...routes.flat().map(({ x }) => x));
  let height = linked.size ? graph.graph().height : 0;

  const rowWidth = Math.max(width, 150 * Math.sqrt(sizes.length - linked.size), 200);
  let [x, y] = [0, linked.size ? height + 14 : 0];
  const centres = sizes.map((size, at): Point => {
    if (linked.has(at)) return graph.node(`n${at}`);
    if (x > 0 && x + size.width > rowWidth) [x, y] = [0, height + 8];
    const centre = { x: x + size.width / 2, y: y + size.height / 2 };
    [width, height] = [Math.max(width, x + size.width), Math.max(height, y + size.height)];
    x += size.width + 8;
    return centre;
  });
  return { width, height, centres, routes };
}

/** Where the node is in the whole drawing, or null if it is not drawn. */
export function locate(interior: Interior, path: string): Box | null {
  for (const { node, inside, ...box } of interior.children) {
    if (node.path === path) return { ...box, height: HEADER_PIXELS };
    const within = inside && locate(inside, path);
    if (within) return { ...within, x: within.x + box.x, y: within.y + box.y };
  }
  return null;
}
