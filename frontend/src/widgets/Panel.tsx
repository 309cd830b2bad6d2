import type { ComponentChildren } from "preact";
import { useMemo } from "preact/hooks";
import { remembered } from "../host/remembered";
import { count } from "../text/numbers";
import { Icon } from "./Icon";

interface Props {
  title: string;
  badge?: number;
  note?: string;
  actions?: ComponentChildren;
  startsOpen?: boolean;
  children: ComponentChildren;
}

/** A section of a side pane that folds away. `startsOpen` holds until the user chooses. */
export function Panel({ title, badge, note, actions, startsOpen = true, children }: Props) {
  const chosen = useMemo(() => remembered<boolean | null>(`panel:${title}`, null), [title]);
  const open = chosen.value ?? startsOpen;
  const toggle = () => {
    chosen.value = !open;
  };
  return (
    <section class={`panel ${open ? "open" : ""}`} aria-label={title}>
      <header>
        <button type="button" class="heading" aria-expanded={open} onClick={toggle}>
          <Icon name={open ? "down" : "right"} />
          {title}
        </button>
        {!!badge && <span class="badge">{count(badge)}</span>}
        <span class="muted clipped grow">{note}</span>
        {actions}
      </header>
      {open && children}
    </section>
  );
}
