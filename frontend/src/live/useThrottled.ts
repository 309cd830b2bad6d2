import { useEffect, useRef, useState } from "preact/hooks";

/** The value, changing at most once in `milliseconds`. The last one always arrives. */
export function useThrottled<T>(value: T, milliseconds: number): T {
  const shown = useRef({ value, since: 0 });
  const [, wake] = useState(0);
  const now = performance.now();
  if (value !== shown.current.value && now - shown.current.since >= milliseconds) shown.current = { value, since: now };
  useEffect(() => {
    if (value === shown.current.value) return;
    const timer = setTimeout(() => wake(performance.now()), milliseconds);
    return () => clearTimeout(timer);
  });
  return shown.current.value;
}
