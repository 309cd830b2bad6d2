import type { Box } from "../drawing/mosaic";
import { clamp } from "../text/numbers";
import type { Size } from "../widgets/useSize";

/** A point of the drawing appears at its own position times `zoom`, plus `x` and `y`. */
export interface Camera {
  x: number;
  y: number;
  zoom: number;
}

const LEAST_ZOOM = 0.02;
const MOST_ZOOM = 3;
const MARGIN = 10;

/** All of the drawing; or its top, where all of it would be smaller than `leastZoom`. */
export function fitted(drawing: Size, view: Size, leastZoom = LEAST_ZOOM): Camera {
  const fitting = Math.min((view.width - 2 * MARGIN) / drawing.width, (view.height - 2 * MARGIN) / drawing.height);
  const zoom = clamp(fitting, leastZoom, 1.15);
  return {
    zoom,
    x: (view.width - drawing.width * zoom) / 2,
    y: Math.max(MARGIN, (view.height - drawing.height * zoom) / 2),
  };
}

export function zoomedAt(camera: Camera, factor: number, x: number, y: number): Camera {
  const zoom = clamp(camera.zoom * factor, LEAST_ZOOM, MOST_ZOOM);
  const ratio = zoom / camera.zoom;
  return { zoom, x: x - (x - camera.x) * ratio, y: y - (y - camera.y) * ratio };
}

/** Stays put if the middle of the box is well on screen, and otherwise centres it. */
export function showing(camera: Camera, box: Box, view: Size): Camera {
  const [x, y] = [(box.x + box.width / 2) * camera.zoom, (box.y + box.height / 2) * camera.zoom];
  const inside = (at: number, extent: number) => at > 3 * MARGIN && at < extent - 3 * MARGIN;
  if (inside(x + camera.x, view.width) && inside(y + camera.y, view.height)) return camera;
  return { zoom: camera.zoom, x: view.width / 2 - x, y: view.height / 2 - y };
}
