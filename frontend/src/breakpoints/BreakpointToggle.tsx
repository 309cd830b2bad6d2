interface Props {
  label: string;
  checked: boolean | "mixed";
  conditional?: boolean;
  /** In a list that handles the keyboard itself, a stop at every row would only be in the way. */
  focusable?: boolean;
  disabled?: boolean;
  onToggle: () => void;
}

export function BreakpointToggle({ label, checked, conditional, focusable, disabled, onToggle }: Props) {
  return (
    <button
      type="button"
      role="checkbox"
      class={`toggle ${conditional ? "conditional" : ""}`}
      tabIndex={focusable ? 0 : -1}
      aria-label={label}
      aria-checked={checked}
      title={label}
      disabled={disabled}
      onClick={(event) => {
        event.stopPropagation();
        onToggle();
      }}
    />
  );
}
