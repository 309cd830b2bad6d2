import type { ComponentChildren } from "preact";
import { Icon, type IconName } from "./Icon";

interface Props {
  onClick: (event: MouseEvent) => void;
  children?: ComponentChildren;
  icon?: IconName;
  /** The name of a button that shows only its icon. */
  label?: string;
  title?: string;
  kind?: "primary" | "quiet" | "link";
  disabled?: boolean;
  pressed?: boolean;
  opensMenu?: boolean;
}

/** Disabled through ARIA, so that Step keeps the keyboard's focus while the program runs to its next stop. */
export function Button({ onClick, children, icon, label, title, kind, disabled, pressed, opensMenu }: Props) {
  return (
    <button
      type="button"
      class={`button ${kind ?? ""} ${children ? "" : "square"}`}
      aria-label={label}
      title={title ?? label}
      aria-disabled={disabled || undefined}
      aria-pressed={pressed}
      aria-haspopup={opensMenu ? "menu" : undefined}
      onClick={(event) => disabled || onClick(event)}
    >
      {icon && <Icon name={icon} />}
      {children}
    </button>
  );
}
