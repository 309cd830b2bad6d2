import { BreakpointToggle } from "../breakpoints/BreakpointToggle";
import { HealthPill } from "../drawing/legends";
import { breakpointsOn, isConditional, setBreakpoints } from "../state/breakpoints";
import { hasFailed, isOlder, readingOf } from "../state/catalog";
import { currentTensor, pinned, selected } from "../state/selection";
import { count, counted } from "../text/numbers";
import { shapeText, shortDtype } from "../text/tensors";
import { Icon } from "../widgets/Icon";
import { openMenu } from "../widgets/Menu";
import { namesUnder, type ScopeNode } from "./scopes";
import { menuFor } from "./tensorMenu";

const INDENT_PIXELS = 11;
const DEEPEST_INDENT = 10;

/** A name that is both a tensor and a scope toggles only its own breakpoint, and shows those inside as mixed. */
export function checkedState(node: ScopeNode, breakpointsUnder: number): boolean | "mixed" {
  const all = node.tensor ? breakpointsOn.value.break.has(node.tensor.name) : breakpointsUnder === node.size;
  return breakpointsUnder > 0 && (all || "mixed");
}

export function toggleNode(node: ScopeNode, breakpointsUnder: number): void {
  const names = node.tensor ? [node.tensor.name] : namesUnder(node);
  setBreakpoints(names, checkedState(node, breakpointsUnder) !== true);
}

interface Props {
  node: ScopeNode;
  id: string;
  open: boolean;
  active: boolean;
  breakpointsUnder: number;
  canBreak: boolean;
  onFold: () => void;
  onChoose: (event: MouseEvent) => void;
}

export function TreeRow({ node, id, open, active, breakpointsUnder, canBreak, onFold, onChoose }: Props) {
  const { tensor, path } = node;
  const points = breakpointsOn.value.break.get(path);
  const fold = (event: MouseEvent) => {
    event.stopPropagation();
    onFold();
  };
  return (
    // biome-ignore lint/a11y/useKeyWithClickEvents: the tree handles the keys for all its rows.
    <div
      id={id}
      role="treeitem"
      tabIndex={-1}
      class={`row ${active ? "active" : ""} ${path === currentTensor.value ? "current" : ""}`}
      aria-label={path}
      aria-level={node.depth + 1}
      aria-selected={!!tensor && path === selected.value}
      aria-expanded={node.children.length ? open : undefined}
      onClick={onChoose}
      onContextMenu={(event) => openMenu(event, path, menuFor(node))}
    >
      {canBreak && tensor?.kind !== "origin" ? (
        <BreakpointToggle
          label={`Break on ${path}`}
          checked={checkedState(node, breakpointsUnder)}
          conditional={points?.every(isConditional)}
          onToggle={() => toggleNode(node, breakpointsUnder)}
        />
      ) : (
        <span class="toggle-room" />
      )}
      <span class="twisty" style={{ marginLeft: `${Math.min(node.depth, DEEPEST_INDENT) * INDENT_PIXELS}px` }}>
        {node.children.length > 0 && (
          <button type="button" tabIndex={-1} aria-label={`${open ? "Collapse" : "Expand"} ${path}`} onClick={fold}>
            <Icon name={open ? "down" : "right"} />
          </button>
        )}
      </span>
      <span class="name clipped" title={[path, tensor?.op, tensor?.kind.replace("_", " ")].filter(Boolean).join("\n")}>
        {node.label}
      </span>
      <span class="op clipped">{tensor?.op !== node.label && tensor?.op}</span>
      {tensor ? (
        <Facts name={path} dtype={tensor.dtype} shape={tensor.shape} />
      ) : (
        <span class="facts">{count(node.size)}</span>
      )}
    </div>
  );
}

function Facts({ name, dtype, shape }: { name: string; dtype: string; shape: number[] | null }) {
  const { hits = 0, latest = null } = readingOf(name) ?? {};
  // A failed step's shapes are what went wrong, so an earlier step's must not stand in for them.
  const knownShape = latest && !(hasFailed.value && isOlder(latest)) ? latest.shape : shape;
  const knownDtype = dtype || latest?.dtype || "";
  return (
    <>
      {breakpointsOn.value.watch.has(name) && <span class="tag">rec</span>}
      {breakpointsOn.value.log.has(name) && <span class="tag">log</span>}
      {pinned.value.includes(name) && <span class="tag">pin</span>}
      {hits > 0 && (
        <span class="badge" title={counted(hits, "hit")}>
          {count(hits)}
        </span>
      )}
      <span class="facts clipped" title={`${knownDtype} ${knownShape ? shapeText(knownShape) : ""}`}>
        {shortDtype(knownDtype)}
        {knownShape && shapeText(knownShape, ",")}
      </span>
      {latest?.summary && <HealthPill summary={latest.summary} older={isOlder(latest) ? latest.when : null} />}
    </>
  );
}
