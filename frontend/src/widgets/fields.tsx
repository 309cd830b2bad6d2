import { clamp } from "../text/numbers";

interface ChoiceProps<T> {
  label: string;
  value: T;
  options: readonly T[];
  textOf?: (option: T) => string;
  onChange: (value: T) => void;
}

export function Select<T extends string>({ label, value, options, textOf, onChange }: ChoiceProps<T>) {
  return (
    <select
      aria-label={label}
      title={label}
      value={value}
      onChange={(event) => onChange(event.currentTarget.value as T)}
    >
      {options.map((option) => (
        <option key={option} value={option}>
          {textOf?.(option) ?? option}
        </option>
      ))}
    </select>
  );
}

export function Segments<T extends string>({ label, value, options, onChange }: ChoiceProps<T>) {
  return (
    <div class="segments" role="group" aria-label={label}>
      {options.map((option) => (
        <button key={option} type="button" aria-pressed={option === value} onClick={() => onChange(option)}>
          {option}
        </button>
      ))}
    </div>
  );
}

interface CheckboxProps {
  label: string;
  checked: boolean;
  title?: string;
  onChange: (checked: boolean) => void;
}

export function Checkbox({ label, checked, title, onChange }: CheckboxProps) {
  return (
    <label class="field" title={title}>
      <input type="checkbox" checked={checked} onChange={(event) => onChange(event.currentTarget.checked)} />
      {label}
    </label>
  );
}

interface NumberProps {
  label: string;
  value: number;
  min?: number;
  max: number;
  onChange: (value: number) => void;
}

/** Uncontrolled between changes of `value`, so that a redraw does not undo what is half typed. */
export function WholeNumber({ label, value, min = 0, max, onChange }: NumberProps) {
  const show = (input: HTMLInputElement | null) => {
    if (input && input.dataset.shown !== String(value)) input.dataset.shown = input.value = String(value);
  };
  return (
    <input
      ref={show}
      type="number"
      aria-label={label}
      title={label}
      min={min}
      max={max}
      onInput={({ currentTarget: input }) => input.value && input.validity.valid && onChange(input.valueAsNumber)}
      onChange={({ currentTarget: input }) => {
        const typed = input.valueAsNumber;
        const accepted = Number.isNaN(typed) ? value : clamp(Math.round(typed), min, max);
        input.value = String(accepted);
        onChange(accepted);
      }}
    />
  );
}

export function Slider({ label, value, min = 0, max, onChange }: NumberProps) {
  return (
    <input
      type="range"
      aria-label={label}
      title={label}
      min={min}
      max={max}
      value={value}
      disabled={max <= min}
      onInput={(event) => onChange(event.currentTarget.valueAsNumber)}
    />
  );
}
