import { effect, signal } from "@preact/signals";

export const dark = signal(false);
/** False behind another browser tab, and behind another of TensorBoard's tabs. */
export const visible = signal(true);

/** The iframe inherits neither TensorBoard's theme nor the keyboard, and is not told when it is hidden. */
export function followHost(): void {
  const host = window.parent.document.body;
  const readTheme = () => {
    dark.value = host.classList.contains("dark-mode");
    document.documentElement.classList.toggle("dark", dark.value);
  };
  new MutationObserver(readTheme).observe(host, { attributeFilter: ["class"] });
  readTheme();

  const readVisibility = () => {
    visible.value = window.innerHeight > 0 && !document.hidden;
  };
  window.addEventListener("resize", readVisibility);
  document.addEventListener("visibilitychange", readVisibility);
  readVisibility();
  effect(() => {
    if (visible.value) window.focus();
  });
}
