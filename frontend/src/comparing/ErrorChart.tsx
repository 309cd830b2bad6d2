import { useLayoutEffect, useRef } from "preact/hooks";
import { clamp } from "../text/numbers";
import { hideTooltip, showTooltip } from "../widgets/Tooltip";
import { useSize } from "../widgets/useSize";
import { bandsOf, type Choice, type Choosing, errorText, LEAST_POWER, nearestChoice, powerOf, rowText } from "./errors";

const [LEFT, RIGHT, TOP, BOTTOM] = [44, 10, 20, 20];
/** An error of 0 has no power of ten, and gets a line of its own this far beneath the least. */
const ZERO_GAP = 1.5;
const OTHER_STEPS = 6;

/** Tensors across, in execution order, with a line for each step. A bug shows as a jump. */
export function ErrorChart({ comparison: { rows, steps }, first, chosen, onChoose }: Choosing) {
  const holder = useRef<HTMLDivElement>(null);
  const { width, height } = useSize(holder);
  useLayoutEffect(() => hideTooltip, []);
  const pitch = (width - LEFT - RIGHT) / rows.length;
  const xOf = (row: number) => LEFT + (row + 0.5) * pitch;
  const yOfPower = (power: number) => TOP + (power / (LEAST_POWER - ZERO_GAP)) * (height - TOP - BOTTOM);
  const yOf = (error: number | null) => yOfPower(error === 0 ? LEAST_POWER - ZERO_GAP : powerOf(error));
  const lineOf = (step: number) =>
    rows.flatMap(({ cells: { [step]: cell } }, row) => (cell ? [`${xOf(row)},${yOf(cell.error)}`] : [])).join(" ");
  const dotOf = ({ row, step }: Choice) => ({ cx: xOf(row), cy: yOf(rows[row]?.cells[step]?.error ?? null) });
  const under = ({ offsetX }: MouseEvent) =>
    nearestChoice(rows, clamp(Math.floor((offsetX - LEFT) / pitch), 0, rows.length - 1), chosen.step);
  const onPointerMove = (event: PointerEvent) => {
    const { row, step } = under(event);
    const shown = rows[row];
    const error = errorText(shown?.cells[step]?.error ?? null);
    showTooltip(event, shown ? `${rowText(shown)}\nstep ${steps[step]}: ${error}` : null);
  };
  const others = steps
    .map((_, at) => at)
    .filter((at) => at !== chosen.step && Math.abs(at - chosen.step) <= OTHER_STEPS);
  const isLate = !!first && xOf(first.row) > width / 2;
  return (
    <div ref={holder} class="error-chart canvas-holder">
      {width > 0 && (
        <svg
          role="img"
          aria-label="Relative error by tensor and step"
          onPointerMove={onPointerMove}
          onPointerLeave={hideTooltip}
          onPointerDown={(event) => onChoose(under(event))}
        >
          {bandsOf(rows).map(({ title, start, end }, at) => (
            <g key={start}>
              {at % 2 === 0 && (
                <rect x={LEFT + start * pitch} y={TOP} width={(end - start) * pitch} height={height - TOP - BOTTOM} />
              )}
              {(end - start) * pitch > title.length * 5.5 && (
                <text x={xOf((start + end - 1) / 2)} y={height - 5} text-anchor="middle">
                  {title}
                </text>
              )}
            </g>
          ))}
          {[1, 1e-2, 1e-4, 1e-6, 1e-8, 0].map((error) => (
            <g key={error}>
              <line x1={LEFT} x2={width - RIGHT} y1={yOf(error)} y2={yOf(error)} />
              <text x={LEFT - 6} y={yOf(error) + 4} text-anchor="end">
                {error === 1 ? "≥ 1" : errorText(error)}
              </text>
            </g>
          ))}
          {others.map((step) => (
            <polyline key={step} points={lineOf(step)} />
          ))}
          <polyline class="chosen" points={lineOf(chosen.step)} />
          {first && (
            <g class="first">
              <line x1={xOf(first.row)} x2={xOf(first.row)} y1={4} y2={height - BOTTOM} />
              <circle r={4} {...dotOf(first)} />
              <text x={xOf(first.row) + (isLate ? -6 : 6)} y={13} text-anchor={isLate ? "end" : "start"}>
                first difference, step {steps[first.step]}
              </text>
            </g>
          )}
          <circle class="chosen" r={6} {...dotOf(chosen)} />
        </svg>
      )}
    </div>
  );
}
