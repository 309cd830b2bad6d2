import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import type { Span } from "../api/types";
import { inks, penFor } from "../drawing/canvas";
import { ColourBar } from "../drawing/legends";
import { type Cell, cellUnder, fitMosaic, type Mosaic, offsetOf, tileBox } from "../drawing/mosaic";
import { dark } from "../host/frame";
import { titleOfPane } from "../state/selection";
import { brief, count } from "../text/numbers";
import { Button } from "../widgets/Button";
import { drag } from "../widgets/drag";
import { hideTooltip, showTooltip } from "../widgets/Tooltip";
import { useSize } from "../widgets/useSize";
import { indexAt, roleOf } from "./axes";
import { Figure } from "./Figure";
import { colourHeatmap, colourImage, drawHeatmap, layOut, READABLE } from "./heatmapDrawing";
import { fitRange, lengthOf, rangeFrom, zoomRange } from "./ranges";
import { coarse, indexText, type Scene, spanOf, useWindow, type Windowed } from "./scene";

export const MOST_TILES = 64;

/** A heatmap or an image that zooms from the whole tensor to single numbers. All tiles zoom together. */
export function Heatmap({ scene, asImage }: { scene: Scene; asImage: boolean }) {
  const { shape, axes, look, change } = scene;
  const holder = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const size = useSize(holder);
  const sizeOn = (axis: number | null) => (axis === null ? 1 : (shape[axis] ?? 1));
  const [rowCount, columnCount, tileCount] = [sizeOn(axes.rows), sizeOn(axes.columns), sizeOn(axes.tiles)];
  const [rows, columns] = [fitRange(look.rows, rowCount), fitRange(look.columns, columnCount)];
  const zoomed = lengthOf(rows) < rowCount || lengthOf(columns) < columnCount;
  const firstTile = Math.floor((scene.index[axes.tiles ?? -1] ?? 0) / MOST_TILES) * MOST_TILES;
  const tiles = { start: firstTile, stop: Math.min(tileCount, firstTile + MOST_TILES) };
  const square = asImage ? true : zoomed ? false : undefined;
  const planned = [asImage ? 1 : lengthOf(tiles), lengthOf(rows), lengthOf(columns)];
  const room = fitMosaic(planned, { x: 0, y: 0, width: size.width - 60, height: size.height - 20 }, { square }).tile;
  const spans = {
    tiles: spanOf(axes.tiles, tiles, MOST_TILES),
    rows: spanOf(axes.rows, rows, Math.min(lengthOf(rows), coarse(room.height * (asImage ? 2 : 1)))),
    columns: spanOf(axes.columns, columns, Math.min(lengthOf(columns), coarse(room.width * (asImage ? 2 : 1)))),
  };
  const outcome = useWindow(scene, size.width ? spans : null);
  const windowed = outcome.value;
  const colouring = useMemo(() => windowed && (asImage ? colourImage : colourHeatmap)(windowed), [windowed, asImage]);
  const mosaic = useMemo(
    () => windowed && colouring && layOut(windowed, colouring, size, square),
    [windowed, colouring, size, square],
  );
  const ink = inks(dark.value).text;
  // Of the scene, only the cursor is drawn.
  useLayoutEffect(() => {
    const pen = penFor(canvas.current, size);
    if (!pen || !windowed || !colouring || !mosaic) return;
    drawHeatmap(pen, windowed, colouring, mosaic, {
      ink,
      numbered: !asImage,
      tileNoun: scene.measured !== scene.slicing && axes.tiles === 1 ? "head " : "",
      cursor: cursorCell(scene, windowed, mosaic),
    });
  }, [mosaic, ink, look.cursor]);
  useLayoutEffect(() => hideTooltip, []);

  const under = (event: MouseEvent) => (mosaic ? cellUnder(mosaic, event.offsetX, event.offsetY) : null);
  const zoom = (factor: number, x = 0.5, y = 0.5) => {
    const most = { width: room.width / READABLE.width, height: room.height / READABLE.height / 1.5 };
    const least = asImage ? { width: 2, height: 2 } : most;
    change({
      rows: zoomRange(rows, factor, y, Math.floor(least.height), rowCount),
      columns: zoomRange(columns, factor, x, Math.floor(least.width), columnCount),
    });
  };
  const onWheel = (event: WheelEvent) => {
    event.preventDefault();
    const cell = under(event);
    if (!mosaic || !cell || !event.deltaY) return;
    const box = tileBox(mosaic, cell.tile);
    const factor = 2 ** Math.max(-0.5, Math.min(0.5, event.deltaY / 200));
    zoom(factor, (event.offsetX - box.x) / box.width, (event.offsetY - box.y) / box.height);
  };
  const onPointerDown = (press: PointerEvent) => {
    const cell = under(press);
    if (!mosaic || !windowed || !cell) return;
    const pan = (x: number, y: number) =>
      change({
        rows: rangeFrom(rows.start - (y / mosaic.tile.height) * lengthOf(rows), lengthOf(rows), rowCount),
        columns: rangeFrom(columns.start - (x / mosaic.tile.width) * lengthOf(columns), lengthOf(columns), columnCount),
      });
    const index = indexOfCell(scene, windowed, cell);
    drag(press, pan, () => change({ cursor: index, index }));
  };
  const onPointerMove = (event: PointerEvent) => {
    const cell = under(event);
    showTooltip(event, cell && mosaic && windowed ? describe(scene, windowed, mosaic, cell) : null);
  };
  const [, perRow = 1, perColumn = 1] = windowed?.strides ?? [];
  return (
    <Figure outcome={outcome}>
      <div ref={holder} class="canvas-holder">
        <canvas
          ref={canvas}
          role="img"
          aria-label={`${asImage ? "Image" : "Heatmap"} of ${titleOfPane(scene.name)}`}
          class={zoomed ? "movable" : ""}
          onWheel={onWheel}
          onPointerDown={onPointerDown}
          onPointerMove={onPointerMove}
          onPointerLeave={hideTooltip}
        />
      </div>
      <figcaption>
        {colouring?.ofChange && <span>Change</span>}
        {colouring?.scale && <ColourBar scale={colouring.scale} />}
        <span class="grow clipped">
          {perRow * perColumn > 1 && `Each cell shows the most extreme of ${count(perRow)} × ${count(perColumn)}`}
        </span>
        <span class="buttons">
          <Button kind="quiet" icon="plus" label="Zoom in" onClick={() => zoom(0.5)} />
          <Button kind="quiet" icon="minus" label="Zoom out" disabled={!zoomed} onClick={() => zoom(2)} />
          <Button
            kind="quiet"
            icon="fit"
            label="Show the whole tensor"
            disabled={!zoomed}
            onClick={() => change({ rows: null, columns: null })}
          />
        </span>
      </figcaption>
    </Figure>
  );
}

/** The first of the elements that the cell covers. */
function indexOfCell({ axes }: Scene, { window, strides }: Windowed, { tile, row, column }: Cell): number[] {
  const at = (span: Span | null | undefined, cell: number, stride = 1) => (span?.start ?? 0) + cell * stride;
  return indexAt(axes, window.index, {
    tiles: at(window.tiles, tile),
    rows: at(window.rows, row, strides[1]),
    columns: at(window.columns, column, strides[2]),
  });
}

function cursorCell({ cursor, axes }: Scene, { window, strides }: Windowed, mosaic: Mosaic): Cell | null {
  if (!cursor || cursor.some((at, axis) => roleOf(axes, axis) === "slider" && at !== window.index[axis])) return null;
  const spans = [window.tiles, window.rows, window.columns];
  const [tile = 0, row = 0, column = 0] = spans.map((span, which) =>
    span ? Math.floor(((cursor[span.axis] ?? 0) - span.start) / (strides[which] ?? 1)) : 0,
  );
  const inside = Math.min(tile, row, column) >= 0 && row < mosaic.rows && column < mosaic.columns;
  return inside ? { tile: Math.min(tile, mosaic.count - 1), row, column } : null;
}

function describe(scene: Scene, windowed: Windowed, mosaic: Mosaic, cell: Cell): string {
  const { cells, strides, before, change } = windowed;
  const at = offsetOf(mosaic, cell);
  const index = indexText(scene.slicing, indexOfCell(scene, windowed, cell));
  const channels = (cells.shape[0] ?? 1) / mosaic.count;
  const values = Array.from({ length: channels }, (_, plane) => cells.exact(at + plane * mosaic.rows * mosaic.columns));
  const isMerged = Math.max(...strides) > 1;
  const moved = change?.[at] ?? 0;
  const was = moved === 0 ? "" : isMerged ? `; the greatest change is ${brief(moved)}` : `, was ${before?.exact(at)}`;
  return `${isMerged ? `near ${index}:` : `${index} =`} ${values.join(", ")}${was}`;
}
