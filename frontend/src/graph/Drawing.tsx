import { count } from "../text/numbers";
import type { ScopeNode } from "../tree/scopes";
import { HEADER_PIXELS, type Interior, PAGE_SIZE, type Placed, type Point, shortLabel } from "./layout";

/** What the drawing shows about each node, and what it calls when one is used. */
export interface Behaviour {
  selected: string | null;
  /** The tensor at which the program is stopped, and the scopes around it. */
  current: ReadonlySet<ScopeNode>;
  breakpoints: ReadonlyMap<ScopeNode, number>;
  nonfinite: ReadonlyMap<ScopeNode, number>;
  onChoose: (node: ScopeNode) => void;
  onFold: (node: ScopeNode) => void;
  onMenu: (event: Event, node: ScopeNode) => void;
  onPage: (scope: ScopeNode, page: number) => void;
}

export function Drawing({
  scope,
  interior,
  behaviour,
}: {
  scope: ScopeNode;
  interior: Interior;
  behaviour: Behaviour;
}) {
  return (
    <>
      {interior.edges.map(({ link, points }) => (
        <path
          key={`${link[0].path}\n${link[1].path}`}
          class={`edge ${link.some((node) => node.path === behaviour.selected) ? "lit" : ""}`}
          d={curveThrough(points)}
          marker-end="url(#arrow)"
        />
      ))}
      {interior.children.map((placed) => (
        <Node key={placed.node.path} placed={placed} behaviour={behaviour} />
      ))}
      {(interior.pages > 1 || interior.edgesLeftOut > 0) && (
        <Pager scope={scope} interior={interior} onPage={behaviour.onPage} />
      )}
    </>
  );
}

function curveThrough([start, ...rest]: readonly Point[]): string {
  const bends = rest.map(({ x, y }, at) => {
    const next = rest[at + 1];
    return next ? `Q${x} ${y} ${(x + next.x) / 2} ${(y + next.y) / 2}` : `L${x} ${y}`;
  });
  return `M${start?.x} ${start?.y}${bends.join("")}`;
}

/** SVG has no buttons of its own. */
function asButton(label: string, act: () => void, onContextMenu?: (event: Event) => void) {
  return {
    role: "button" as const,
    tabindex: 0,
    "aria-label": label,
    onClick: act,
    onContextMenu,
    onKeyDown: (event: KeyboardEvent) => event.key === "Enter" && act(),
  };
}

function Node({ placed: { node, inside, x, y, width, height }, behaviour }: { placed: Placed; behaviour: Behaviour }) {
  const { path, tensor, children } = node;
  const current = behaviour.current.has(node) && !inside?.children.some((child) => behaviour.current.has(child.node));
  const classes = [
    "node",
    inside ? "unfolded" : tensor ? tensor.kind : "scope",
    path === behaviour.selected && "selected",
    current && "current",
    !inside && behaviour.nonfinite.has(node) && "nonfinite",
  ];
  const centre = (width + (children.length ? 20 : 0)) / 2;
  return (
    <g transform={`translate(${x} ${y})`}>
      <g
        class={classes.filter(Boolean).join(" ")}
        aria-current={current ? "step" : undefined}
        {...asButton(
          path,
          () => behaviour.onChoose(node),
          (event) => behaviour.onMenu(event, node),
        )}
      >
        <title>{path}</title>
        <rect width={width} height={height} rx={tensor && !inside ? 4 : 9} />
        <text x={centre} y={14}>
          {current && "▶ "}
          {shortLabel(node.label)}
        </text>
        <text x={centre} y={27} class="detail">
          {tensor ? shortLabel(tensor.op || tensor.kind) : `${count(node.size)} inside`}
        </text>
        {behaviour.breakpoints.has(node) && !inside && <circle cx={width - 1} cy={1} r={5} />}
      </g>
      {children.length > 0 && (
        <g class="fold" {...asButton(`${inside ? "Collapse" : "Expand"} ${path}`, () => behaviour.onFold(node))}>
          <rect x={4} y={HEADER_PIXELS / 2 - 9} width={18} height={18} rx={4} />
          <path d={inside ? "M9 17h8" : "M9 17h8M13 13v8"} />
        </g>
      )}
      {inside && <Drawing scope={node} interior={inside} behaviour={behaviour} />}
    </g>
  );
}

function Pager({ scope, interior, onPage }: { scope: ScopeNode; interior: Interior; onPage: Behaviour["onPage"] }) {
  const { page, pages, width, edgesLeftOut } = interior;
  const total = scope.children.length;
  const notes = [
    pages > 1 && `${count(page * PAGE_SIZE + 1)}–${count(Math.min(total, (page + 1) * PAGE_SIZE))} of ${count(total)}`,
    edgesLeftOut > 0 && `${count(edgesLeftOut)} edges left out`,
  ];
  const turn = (by: number, label: string, arrow: string) => (
    <g class="fold" transform={`translate(${by * 130} 0)`} {...asButton(label, () => onPage(scope, page + by))}>
      <rect x={-9} y={-13} width={18} height={18} rx={4} />
      <path d={arrow} />
    </g>
  );
  return (
    <g class="pager" transform={`translate(${width / 2} ${(scope.parent ? HEADER_PIXELS : 0) + 17})`}>
      <text>{notes.filter(Boolean).join(", ")}</text>
      {page > 0 && turn(-1, `Earlier nodes of ${scope.path || "the graph"}`, "M2-8l-4 4 4 4")}
      {page < pages - 1 && turn(1, `Later nodes of ${scope.path || "the graph"}`, "M-2-8l4 4-4 4")}
    </g>
  );
}
