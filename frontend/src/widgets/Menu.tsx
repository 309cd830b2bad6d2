import { signal } from "@preact/signals";
import { useLayoutEffect, useRef } from "preact/hooks";
import { clamp } from "../text/numbers";

export interface MenuItem {
  label: string;
  run: () => void;
  disabled?: boolean;
  /** Starts a new group. */
  divided?: boolean;
}

const opened = signal<{ x: number; y: number; title: string; items: readonly MenuItem[] } | null>(null);

/** At the pointer for a right click; under the element for a button or a key. */
export function openMenu(event: Event, title: string, items: readonly MenuItem[], anchor?: Element | null): void {
  event.preventDefault();
  event.stopPropagation();
  const box = (anchor ?? (event.currentTarget as Element)).getBoundingClientRect();
  const atPointer = !anchor && event instanceof MouseEvent && event.type === "contextmenu";
  const [x, y] = atPointer ? [event.clientX, event.clientY] : [box.left, box.bottom + 2];
  opened.value = { x, y, title, items };
}

function close(): void {
  opened.value = null;
}

export function Menu() {
  const menu = opened.value;
  const element = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const list = element.current;
    if (!menu || !list) return;
    list.style.left = `${clamp(menu.x, 4, window.innerWidth - list.offsetWidth - 4)}px`;
    list.style.top = `${clamp(menu.y, 4, window.innerHeight - list.offsetHeight - 4)}px`;
    const opener = document.activeElement as HTMLElement | null;
    list.querySelector<HTMLElement>("button:enabled")?.focus();
    const closeFromOutside = (event: Event) => list.contains(event.target as Node) || close();
    window.addEventListener("pointerdown", closeFromOutside, true);
    return () => {
      window.removeEventListener("pointerdown", closeFromOutside, true);
      opener?.focus({ preventScroll: true });
    };
  }, [menu]);
  if (!menu) return null;

  const onKeyDown = (event: KeyboardEvent) => {
    event.stopPropagation();
    const buttons = [...(element.current?.querySelectorAll<HTMLElement>("button:enabled") ?? [])];
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (move) buttons.at((buttons.indexOf(event.target as HTMLElement) + move) % buttons.length)?.focus();
    else if (event.key === "Escape" || event.key === "Tab") close();
    else return;
    event.preventDefault();
  };
  return (
    <div ref={element} class="menu" role="menu" aria-label={menu.title} onKeyDown={onKeyDown}>
      <div class="menu-title clipped">{menu.title}</div>
      {menu.items.map((item) => (
        <button
          key={item.label}
          type="button"
          role="menuitem"
          class={`clipped ${item.divided ? "divided" : ""}`}
          disabled={item.disabled}
          onClick={() => {
            close();
            item.run();
          }}
        >
          {item.label}
        </button>
      ))}
    </div>
  );
}
