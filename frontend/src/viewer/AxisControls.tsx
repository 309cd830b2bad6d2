import { count } from "../text/numbers";
import { Select, Slider, WholeNumber } from "../widgets/fields";
import { type Axes, type Mode, type Role, roleOf, rolesIn, withRole } from "./axes";
import { MOST_TILES } from "./Heatmap";
import type { Scene } from "./scene";

/** `chosen` holds the roles that this mode cannot show too, so that they come back in one that can. */
export function AxisControls({ scene, mode, chosen }: { scene: Scene; mode: Mode; chosen: Axes }) {
  const { shape, axes, index, cursor, change } = scene;
  if (shape.length < 2) return null;
  const textOf = (role: Role) =>
    mode === "Line" && role === "columns" ? "x" : mode === "Image" && role === "tiles" ? "colour" : role;
  const assign = (axis: number, role: Role) =>
    change({ axes: withRole(mode === "Image" ? axes : chosen, axis, role), rows: null, columns: null });
  return (
    <div class="bar wrapping axes">
      {shape.map((size, axis) => {
        const role = roleOf(axes, axis);
        const slides = size > (role === "slider" ? 1 : role === "tiles" ? MOST_TILES : Number.POSITIVE_INFINITY);
        const move = (to: number) => change({ index: index.with(axis, to), cursor: cursor?.with(axis, to) ?? null });
        const position = { value: index[axis] ?? 0, max: size - 1, onChange: move };
        return (
          <span key={axis} class={`field ${slides ? "sliding" : ""}`}>
            <span class="muted" title={`Axis ${axis} has ${count(size)} elements`}>
              {count(size)}
            </span>
            <Select
              label={`Role of axis ${axis}`}
              value={role}
              options={rolesIn(mode, size)}
              textOf={textOf}
              onChange={(next) => assign(axis, next)}
            />
            {slides && <Slider label={`Position on axis ${axis}`} {...position} />}
            {slides && <WholeNumber label={`Index on axis ${axis}`} {...position} />}
          </span>
        );
      })}
    </div>
  );
}
