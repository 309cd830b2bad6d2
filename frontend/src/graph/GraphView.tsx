import { batch, computed } from "@preact/signals";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { breakpointsOn } from "../state/breakpoints";
import { isOlder, readingOf } from "../state/catalog";
import { currentTensor, select, selected } from "../state/selection";
import { countUnder, type ScopeNode, scopesAbove } from "../tree/scopes";
import { menuFor } from "../tree/tensorMenu";
import { Button } from "../widgets/Button";
import { drag } from "../widgets/drag";
import { Empty } from "../widgets/Empty";
import { Select } from "../widgets/fields";
import { openMenu } from "../widgets/Menu";
import { useSize } from "../widgets/useSize";
import { type Camera, fitted, showing, zoomedAt } from "./camera";
import { type Behaviour, Drawing } from "./Drawing";
import { locate } from "./layout";
import { chooseDevice, device, devices, fold, foldAll, interior, isOpen, tree, turnTo, unfoldTo } from "./shownGraph";

const READABLE_ZOOM = 0.75;

const marks = computed(() => {
  const stopped = tree.value.byPath.get(currentTensor.value ?? "");
  const spoiled = [...tree.value.byPath.keys()].filter((name) => {
    const latest = readingOf(name)?.latest;
    const summary = latest && !isOlder(latest) && latest.summary;
    return summary && summary.nan + summary.pos_inf + summary.neg_inf > 0;
  });
  return {
    selected: selected.value,
    current: new Set(stopped ? [stopped, ...scopesAbove(stopped)] : []),
    breakpoints: countUnder(tree.value, breakpointsOn.value.break.keys()),
    nonfinite: countUnder(tree.value, spoiled),
  };
});

export function GraphView() {
  if (tree.value.root.size) return <Canvas />;
  return (
    <Empty title="No graph yet">
      <p>It is drawn once the program has called its model. Press Step to get there.</p>
    </Empty>
  );
}

function Canvas() {
  const holder = useRef<HTMLDivElement>(null);
  const size = useSize(holder);
  const [moved, setCamera] = useState<Camera | null>(null);
  const drawn = interior.value;
  const camera = moved ?? fitted(drawn, size, READABLE_ZOOM);
  const latest = useRef(camera);
  latest.current = camera;
  const dragged = useRef(false);

  const name = selected.value;
  const measured = size.width > 0;
  // Only a new selection moves the camera.
  useLayoutEffect(() => {
    if (name === null || !measured || !batch(() => unfoldTo(name))) return;
    const box = locate(interior.value, name);
    if (box) setCamera((old) => showing(old ?? fitted(interior.value, size, READABLE_ZOOM), box, size));
  }, [name, measured]);

  // Made apart from the camera, so that panning moves one element and redraws nothing.
  const shownMarks = marks.value;
  const drawing = useMemo(() => {
    /** Changes the layout, and keeps the scope's heading where it was on screen. */
    const around = (scope: ScopeNode, change: () => void) => {
      if (dragged.current) return;
      const before = locate(drawn, scope.path);
      change();
      const after = locate(interior.value, scope.path);
      if (!before || !after) return setCamera(null);
      const { x, y, zoom } = latest.current;
      const shift = before.x + before.width / 2 - after.x - after.width / 2;
      setCamera({ zoom, x: x + shift * zoom, y: y + (before.y - after.y) * zoom });
    };
    const onFold = (node: ScopeNode) => around(node, () => fold(node));
    const behaviour: Behaviour = {
      ...shownMarks,
      onFold,
      onChoose: (node) => {
        if (dragged.current) return;
        if (node.tensor) select(node.path);
        else if (!isOpen(node)) onFold(node);
      },
      onPage: (scope, page) => around(scope, () => turnTo(scope, page)),
      onMenu: (event, node) => openMenu(event, node.path, menuFor(node)),
    };
    return <Drawing scope={tree.peek().root} interior={drawn} behaviour={behaviour} />;
  }, [drawn, shownMarks]);

  const onPointerDown = (press: PointerEvent) => {
    dragged.current = false;
    drag(press, (x, y) => {
      dragged.current = true;
      setCamera({ ...camera, x: camera.x + x, y: camera.y + y });
    });
  };
  const onWheel = (event: WheelEvent) => {
    event.preventDefault();
    const { left, top } = (event.currentTarget as Element).getBoundingClientRect();
    setCamera(zoomedAt(camera, 2 ** (-event.deltaY / 400), event.clientX - left, event.clientY - top));
  };
  const zoom = (factor: number) => setCamera(zoomedAt(camera, factor, size.width / 2, size.height / 2));
  const refit = (change: () => void) => {
    change();
    setCamera(null);
  };
  return (
    <div class="graph">
      <div class="bar">
        {devices.value.length > 0 && (
          <Select
            label="Device"
            value={device.value}
            options={devices.value}
            textOf={(name) => name.replace("/job:localhost/replica:0/task:0/device:", "")}
            onChange={(chosen) => refit(() => chooseDevice(chosen))}
          />
        )}
        <span class="grow clipped muted">Drag to pan, scroll to zoom, right-click to break or continue.</span>
        <span class="buttons">
          <Button kind="quiet" onClick={() => refit(foldAll)}>
            Reset
          </Button>
          <Button kind="quiet" icon="plus" label="Zoom in" onClick={() => zoom(1.4)} />
          <Button kind="quiet" icon="minus" label="Zoom out" onClick={() => zoom(1 / 1.4)} />
          <Button kind="quiet" icon="fit" label="Show the whole graph" onClick={() => setCamera(fitted(drawn, size))} />
        </span>
      </div>
      <div ref={holder} class="canvas-holder">
        <svg
          role="group"
          aria-label="Graph"
          onPointerDown={onPointerDown}
          onWheel={onWheel}
          onKeyDownCapture={() => {
            dragged.current = false;
          }}
        >
          <marker
            id="arrow"
            viewBox="0 0 6 6"
            refX={6}
            refY={3}
            markerWidth={7}
            markerHeight={7}
            markerUnits="userSpaceOnUse"
            orient="auto"
          >
            <path d="M0 0l6 3-6 3z" />
          </marker>
          <g transform={`translate(${camera.x} ${camera.y}) scale(${camera.zoom})`}>{drawing}</g>
        </svg>
      </div>
    </div>
  );
}
