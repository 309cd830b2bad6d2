import { useLayoutEffect, useRef } from "preact/hooks";
import { MarkSign } from "../drawing/legends";
import { markFor } from "../drawing/marks";
import { titleOfPane } from "../state/selection";
import { useSize } from "../widgets/useSize";
import { fitIndex, indexAt } from "./axes";
import { Figure } from "./Figure";
import { rangeFrom } from "./ranges";
import { indexText, type Scene, spanOf, useWindow, type Windowed } from "./scene";
import { useGridScroll } from "./useGridScroll";

const ROW_PIXELS = 21;
const MOVES: Record<string, [number, number]> = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
  PageUp: [-10, 0],
  PageDown: [10, 0],
};

export function NumberGrid({ scene }: { scene: Scene }) {
  const { shape, axes, cursor, sample } = scene;
  const scroller = useRef<HTMLDivElement>(null);
  const { width, height } = useSize(scroller);
  const on = (values: readonly number[], axis: number | null, otherwise: number) =>
    axis === null ? otherwise : (values[axis] ?? otherwise);
  const [rowCount, columnCount] = [on(shape, axes.rows, 1), on(shape, axes.columns, 1)];
  const labelPixels = 16 + 7 * String(rowCount - 1).length;
  const wide = sample.dtype === "string" || sample.dtype.startsWith("complex");
  const leastPixels = columnCount === 1 ? Math.min(width - labelPixels, wide ? 600 : 200) : wide ? 150 : 80;
  const fittingRows = Math.max(1, Math.floor(height / ROW_PIXELS) - 1);
  const fittingColumns = Math.max(1, Math.floor((width - labelPixels) / leastPixels) || 1);
  // Widened to fill the view, because a number that is cut off reads as another number.
  const cellPixels = columnCount > fittingColumns ? Math.ceil((width - labelPixels) / fittingColumns) : leastPixels;
  const down = useGridScroll(scroller, "scrollTop", rowCount, fittingRows, ROW_PIXELS);
  const across = useGridScroll(scroller, "scrollLeft", columnCount, fittingColumns, cellPixels);

  // A new cursor or layout moves the view; scrolling must not.
  useLayoutEffect(() => {
    if (!cursor || !width) return;
    down.reveal(on(cursor, axes.rows, 0));
    across.reveal(on(cursor, axes.columns, 0));
  }, [scene.look.cursor, width, fittingRows, fittingColumns, axes.rows, axes.columns]);

  // One more than fits, because the last is partly on screen.
  const part = (first: number, fitting: number, size: number) =>
    rangeFrom(first, Math.min(fitting + 1, size - first), size);
  const spans = {
    rows: spanOf(axes.rows, part(down.first, fittingRows, rowCount), fittingRows + 1),
    columns: spanOf(axes.columns, part(across.first, fittingColumns, columnCount), fittingColumns + 1),
  };
  const outcome = useWindow(scene, width ? spans : null);

  const onKeyDown = (event: KeyboardEvent) => {
    const move = MOVES[event.key];
    if (!move) return;
    event.preventDefault();
    const rows = cursor ? on(cursor, axes.rows, 0) + move[0] : down.first;
    const columns = cursor ? on(cursor, axes.columns, 0) + move[1] : across.first;
    scene.change({ cursor: fitIndex(indexAt(axes, scene.index, { rows, columns }), shape) });
  };
  const onWheel = (event: WheelEvent) => {
    down.onWheel(event, event.deltaY);
    across.onWheel(event, event.deltaX);
  };
  const onScroll = () => {
    down.onScroll();
    across.onScroll();
  };
  return (
    <Figure outcome={outcome}>
      <div
        ref={scroller}
        class="number-grid"
        role="grid"
        aria-label={`Values of ${titleOfPane(scene.name)}`}
        tabIndex={0}
        onScroll={onScroll}
        onWheel={onWheel}
        onKeyDown={onKeyDown}
      >
        <div role="none" style={{ width: `${width + across.travel}px`, height: `${height + down.travel}px` }}>
          <div
            class="number-rows"
            role="rowgroup"
            style={{
              width: `${width}px`,
              height: `${height}px`,
              "--label": `${labelPixels}px`,
              "--cell": `${cellPixels}px`,
            }}
          >
            {outcome.value && <Rows scene={scene} windowed={outcome.value} exact={columnCount === 1} />}
          </div>
        </div>
      </div>
    </Figure>
  );
}

// biome-ignore-start lint/a11y/useFocusableInteractive: the grid takes the focus and the keys for all its cells.
// biome-ignore-start lint/a11y/useKeyWithClickEvents: as above.
function Rows({ scene, windowed, exact }: { scene: Scene; windowed: Windowed; exact: boolean }) {
  const { window, cells, before, change } = windowed;
  const [, height = 1, width = 1] = cells.shape;
  const rows = Array.from({ length: height }, (_, at) => (window.rows?.start ?? 0) + at);
  const columns = Array.from({ length: width }, (_, at) => (window.columns?.start ?? 0) + at);
  const cell = (row: number, column: number, at: number) => {
    const index = indexAt(scene.axes, window.index, { rows: row, columns: column });
    const mark = markFor(cells.numbers[at] as number);
    const isChanged = !!change && change[at] !== 0;
    return (
      <div
        key={column}
        role="gridcell"
        class={`${mark ? "nonfinite" : cells.numbers[at] === 0 && cells.lossless ? "zero" : ""} ${isChanged ? "changed" : ""}`}
        aria-selected={String(index) === String(scene.cursor)}
        title={`${indexText(scene.slicing, index)} = ${cells.exact(at)}${isChanged ? `, was ${before?.exact(at)}` : ""}`}
        onClick={() => scene.change({ cursor: index })}
      >
        {mark && <MarkSign mark={mark} />}
        {exact ? cells.exact(at) : cells.brief(at)}
      </div>
    );
  };
  return (
    <>
      <div role="row">
        <div role="columnheader" />
        {columns.map((column) => (
          <div key={column} role="columnheader">
            {window.columns ? column : "value"}
          </div>
        ))}
      </div>
      {rows.map((row, down) => (
        <div key={down} role="row">
          <div role="rowheader">{window.rows ? row : ""}</div>
          {columns.map((column, across) => cell(row, column, down * width + across))}
        </div>
      ))}
    </>
  );
}
// biome-ignore-end lint/a11y/useKeyWithClickEvents: as above.
// biome-ignore-end lint/a11y/useFocusableInteractive: as above.
