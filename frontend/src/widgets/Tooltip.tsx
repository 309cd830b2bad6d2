import { signal } from "@preact/signals";

const shown = signal<{ x: number; y: number; text: string } | null>(null);

export function showTooltip(pointer: MouseEvent, text: string | null): void {
  shown.value = text === null ? null : { x: pointer.clientX, y: pointer.clientY, text };
}

export function hideTooltip(): void {
  shown.value = null;
}

/** Beside the pointer, on the side that has room. */
export function Tooltip() {
  if (!shown.value) return null;
  const { x, y, text } = shown.value;
  const across = x > window.innerWidth - 260 ? "calc(-100% - 12px)" : "12px";
  const down = y > window.innerHeight - 90 ? "calc(-100% - 12px)" : "14px";
  return (
    <div class="tooltip" role="tooltip" style={{ left: `${x}px`, top: `${y}px`, translate: `${across} ${down}` }}>
      {text}
    </div>
  );
}
