const SLACK_PIXELS = 3;

/** Follows the pointer from a press until its release. A press that hardly moves is a click. */
export function drag(press: PointerEvent, onMove: (x: number, y: number) => void, onClick?: () => void): void {
  if (press.button !== 0) return;
  const over = new AbortController();
  const { signal } = over;
  let moved = false;
  const move = (event: PointerEvent) => {
    const [x, y] = [event.clientX - press.clientX, event.clientY - press.clientY];
    moved ||= Math.hypot(x, y) > SLACK_PIXELS;
    if (moved) onMove(x, y);
  };
  const release = () => {
    over.abort();
    if (!moved) onClick?.();
  };
  window.addEventListener("pointermove", move, { signal });
  window.addEventListener("pointerup", release, { signal });
  window.addEventListener("pointercancel", () => over.abort(), { signal });
}
