import { computed, type Signal, signal } from "@preact/signals";

/** A choice of what to look at, which survives a reload of this browser tab. */
export function remembered<T>(name: string, initial: T): Signal<T> {
  const key = `tb-debugger:${document.baseURI}:${name}`;
  const choice = signal<T>(read(key) ?? initial);
  computed(() => JSON.stringify(choice.value)).subscribe((text) => {
    try {
      sessionStorage.setItem(key, text);
    } catch {
      // Storage is full or forbidden. The choice then lasts until the reload.
    }
  });
  return choice;
}

function read<T>(key: string): T | null {
  try {
    return JSON.parse(sessionStorage.getItem(key) ?? "null");
  } catch {
    return null;
  }
}
