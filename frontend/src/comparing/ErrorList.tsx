import { useMemo } from "preact/hooks";
import type { ComparedRow } from "../api/types";
import { clamp } from "../text/numbers";
import { Name } from "../widgets/Name";
import { VirtualList } from "../widgets/VirtualList";
import { type Choosing, errorText, LEAST_POWER, nearestChoice, PHASE_TITLES, powerOf, rowText } from "./errors";

const STEPS_SHOWN = 3;

/** The larger the error, the deeper the colour. An error of 0 has none. */
function colourOf(error: number | null) {
  const depth = 0.06 + 0.7 * (1 - powerOf(error) / LEAST_POWER) ** 2;
  return error === 0 ? {} : { background: `rgb(145 99 181 / ${depth})`, color: "var(--text)" };
}

/** Every tensor's error, in the chosen step and its neighbours. The arrow keys move through it. */
export function ErrorList({ comparison: { rows, steps }, first, chosen, onChoose }: Choosing) {
  const names = useMemo(() => rows.map((each) => each.name), [rows]);
  const start = clamp(chosen.step - 1, 0, Math.max(0, steps.length - STEPS_SHOWN));
  const shown = steps.slice(start, start + STEPS_SHOWN).map((_, at) => start + at);
  const onKeyDown = (event: KeyboardEvent) => {
    const down = { ArrowUp: -1, ArrowDown: 1 }[event.key] ?? 0;
    const across = { ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? 0;
    if (!down && !across) return;
    event.preventDefault();
    const step = clamp(chosen.step + across, 0, steps.length - 1);
    onChoose(nearestChoice(rows, clamp(chosen.row + down, 0, rows.length - 1), step));
  };
  const row = (index: number) => {
    const each = rows[index] as ComparedRow;
    const isFirstOfPhase = rows[index - 1]?.phase !== each.phase || rows[index - 1]?.part !== each.part;
    return (
      <div
        key={index}
        id={`compared-${index}`}
        class={`error-row ${isFirstOfPhase ? "begins" : ""}`}
        role="option"
        tabIndex={-1}
        aria-label={rowText(each)}
        aria-selected={index === chosen.row}
        onPointerDown={({ target }) =>
          onChoose(nearestChoice(rows, index, Number((target as HTMLElement).dataset.step ?? chosen.step)))
        }
      >
        <Name name={each.name} peers={names} title={rowText(each)} />
        {isFirstOfPhase && <small>{each.part ? `pass ${each.part}` : PHASE_TITLES[each.phase].split(" ")[0]}</small>}
        {shown.map((step) => {
          const cell = each.cells[step];
          const marks = [chosen, first].map((choice) => choice?.row === index && choice.step === step);
          return (
            <output
              key={step}
              data-step={step}
              class={`${marks[0] ? "chosen" : ""} ${marks[1] ? "first" : ""}`}
              style={cell ? colourOf(cell.error) : {}}
            >
              {cell && errorText(cell.error)}
            </output>
          );
        })}
      </div>
    );
  };
  return (
    <>
      <div class="error-row error-head muted">
        <span class="grow clipped">Relative error</span>
        {shown.map((step) => (
          <span key={step}>step {steps[step]}</span>
        ))}
      </div>
      <VirtualList
        count={rows.length}
        rowHeight={22}
        row={row}
        reveal={{ index: chosen.row, key: chosen.row, centred: true }}
        attributes={{
          role: "listbox",
          tabIndex: 0,
          "aria-label": "Compared tensors",
          "aria-activedescendant": `compared-${chosen.row}`,
          class: "error-rows",
          onKeyDown,
        }}
      />
    </>
  );
}
