import { useId, useLayoutEffect, useRef } from "preact/hooks";

interface Props {
  value: string;
  problem: string | null;
  onChange: (text: string) => void;
}

/** Applies on Enter or on leaving the field, since half of a slice is seldom a slice. */
export function SliceField({ value, problem, onChange }: Props) {
  const input = useRef<HTMLInputElement>(null);
  const id = useId();
  useLayoutEffect(() => {
    if (input.current) input.current.value = value;
  }, [value]);
  return (
    <>
      <input
        ref={input}
        type="text"
        class="slice"
        aria-label="Slice"
        aria-invalid={!!problem}
        aria-describedby={problem ? id : undefined}
        placeholder="[0, 2:5]"
        title="Any NumPy index. Press Enter to apply it."
        autocomplete="off"
        spellcheck={false}
        onChange={(event) => onChange(event.currentTarget.value.trim())}
      />
      {problem && (
        <span id={id} class="problem slice-problem" role="alert">
          {problem}
        </span>
      )}
    </>
  );
}
