import { useLayoutEffect } from "preact/hooks";
import type { LeakMap } from "../api/types";
import { hideTooltip, showTooltip } from "../widgets/Tooltip";
import { cellsOf, type LeakCell, leakText } from "./leaks";

const SIDE = 144;
const LARGEST_CELL = 42; // Two of them are as long as the name of an axis.
const LEGEND: [LeakCell["kind"], string][] = [
  ["leak", "Depends, but must not"],
  ["allowed", "Depends, as it may"],
  ["same", "Does not depend"],
];

/** Outputs down and inputs across, as in an attention mask. */
export function LeakFigure({ map }: { map: LeakMap }) {
  useLayoutEffect(() => hideTooltip, []);
  const { unit, inputs, outputs } = map;
  const cells = cellsOf(map);
  const largest = Math.max(...cells.map((cell) => cell.change)) || 1;
  const columns = inputs.length - 1;
  const side = Math.min(LARGEST_CELL, Math.floor(SIDE / Math.max(columns, map.changes.length)));
  return (
    <figure class="leak-map" aria-label="Leak map">
      <Axis side="outputs" name={outputs.length ? `output ${unit}` : "output"} edges={outputs} />
      <div
        class="cells"
        role="img"
        aria-label={leakText(map)}
        style={{ "--cell": `${side}px`, "--columns": columns }}
        onPointerLeave={hideTooltip}
      >
        {cells.map(({ row, column, kind, change, text }) => (
          <i
            key={`${row}:${column}`}
            class={kind}
            style={{ "--strength": Math.sqrt(change / largest) }}
            onPointerMove={(event) => showTooltip(event, text)}
          />
        ))}
      </div>
      <Axis side="inputs" name={`input ${unit}`} edges={inputs} />
      <figcaption>
        {LEGEND.map(([kind, meaning]) => (
          <span key={kind}>
            <i class={kind} />
            {meaning}
          </span>
        ))}
      </figcaption>
    </figure>
  );
}

function Axis({ side, name, edges }: { side: string; name: string; edges: readonly number[] }) {
  const end = edges.at(-1);
  return (
    <div class={`axis-of-${side} ${edges.length > 2 ? "" : "single"}`}>
      <span>{name}</span>
      {end !== undefined && (
        <div>
          <span>{edges[0]}</span>
          <span>{end - 1}</span>
        </div>
      )}
    </div>
  );
}
