import type { TensorRow } from "../api/types";
import { clamp } from "../text/numbers";
import { sizeOf } from "../text/tensors";

export type Mode = "Numbers" | "Heatmap" | "Image" | "Line" | "Histogram" | "History";
export type Role = "rows" | "columns" | "tiles" | "slider";

/** The axis that has each role. Every other axis is a slider. An image's tiles are its colour channels. */
export interface Axes {
  rank: number;
  rows: number | null;
  columns: number | null;
  tiles: number | null;
}

const FEW_ELEMENTS = 32;
const LARGEST_KERNEL = 11;

const isChannels = (size: number | undefined) => size === 1 || size === 3 || size === 4;

/** By the layout that the tensor's layer declares; without one, by the guess that images are square. */
export function defaultAxes(shape: readonly number[], layout: TensorRow["layout"]): Axes {
  const rank = shape.length;
  if (rank < 3) return { rank, rows: rank === 2 ? 0 : null, columns: rank ? rank - 1 : null, tiles: null };
  const [third, second, last] = shape.slice(-3) as [number, number, number];
  const known = layout !== "unknown";
  const smallSquare = shape[0] === shape[1] && third <= LARGEST_KERNEL && third < second;
  if (rank === 4 && (known ? layout === "kernel_out_last" : smallSquare))
    return { rank, rows: 0, columns: 1, tiles: 3 };
  const channelsLast = known
    ? layout === "frame" || (layout === "channels_last" && rank > 3)
    : second !== last && third === second;
  if (channelsLast) return { rank, rows: rank - 3, columns: rank - 2, tiles: rank - 1 };
  return { rank, rows: rank - 2, columns: rank - 1, tiles: layout === "kernel_out_first" ? 0 : rank - 3 };
}

/** Null if the shape is not an image's. A narrow feature map's width is no colour, though it may be 3 or 4. */
function imageAxes(shape: readonly number[], axes: Axes, layout: TensorRow["layout"]): Axes | null {
  const { rank } = axes;
  if (rank < 2) return null;
  if (axes.tiles === null || isChannels(shape[axes.tiles])) return axes;
  const mayBeLast = !layout.endsWith("first") && shape[rank - 1] !== shape[rank - 2];
  if (mayBeLast && isChannels(shape[rank - 1])) return { rank, rows: rank - 3, columns: rank - 2, tiles: rank - 1 };
  if (isChannels(shape[rank - 3])) return { rank, rows: rank - 2, columns: rank - 1, tiles: rank - 3 };
  return { ...axes, tiles: null };
}

/** The roles that the mode can show. The axes of the others become sliders. */
export function axesIn(
  mode: Mode,
  axes: Axes,
  shape: readonly number[],
  layout: TensorRow["layout"] = "unknown",
): Axes {
  const { rank } = axes;
  if (mode === "Numbers") return rank === 1 ? { rank, rows: 0, columns: null, tiles: null } : { ...axes, tiles: null };
  if (mode === "Line") return { rank, rows: null, columns: axes.columns ?? axes.rows, tiles: null };
  return mode === "Image" ? (imageAxes(shape, axes, layout) ?? axes) : axes;
}

export function rolesIn(mode: Mode, size: number): Role[] {
  if (mode === "Line") return ["columns", "slider"];
  const tiled = mode === "Heatmap" || (mode === "Image" && isChannels(size));
  return tiled ? ["rows", "columns", "tiles", "slider"] : ["rows", "columns", "slider"];
}

export function roleOf(axes: Axes, axis: number): Role {
  return (["rows", "columns", "tiles"] as const).find((role) => axes[role] === axis) ?? "slider";
}

/** The axis that had the role takes this one's old role. */
export function withRole(axes: Axes, axis: number, role: Role): Axes {
  const old = roleOf(axes, axis);
  const next = { ...axes };
  if (old !== "slider") next[old] = role === "slider" ? null : axes[role];
  if (role !== "slider") next[role] = axis;
  return next;
}

export function modesFor(shape: readonly number[], dtype: string): Mode[] {
  if (dtype === "string") return ["Numbers"];
  if (!shape.length) return ["Numbers", "History"];
  const all: Mode[] = ["Numbers", "Heatmap", "Image", "Line", "Histogram", "History"];
  return shape.length === 1 ? all.filter((mode) => mode !== "Image") : all;
}

export function defaultMode(shape: readonly number[], dtype: string): Mode {
  if (dtype === "string" || sizeOf(shape) <= FEW_ELEMENTS) return "Numbers";
  return shape.length === 1 ? "Line" : "Heatmap";
}

/** One position on each axis, inside the shape. */
export function fitIndex(index: readonly number[], shape: readonly number[]): number[] {
  return shape.map((size, axis) => clamp(index[axis] ?? 0, 0, size - 1));
}

/** The element at these positions of the axes on screen. */
export function indexAt(axes: Axes, fixed: readonly number[], at: Partial<Record<Role, number>>): number[] {
  return fixed.map((position, axis) => at[roleOf(axes, axis)] ?? position);
}
