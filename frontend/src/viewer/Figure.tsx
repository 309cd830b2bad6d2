import type { ComponentChildren } from "preact";
import type { Outcome } from "../state/fetched";
import { count, counted } from "../text/numbers";
import type { Windowed } from "./scene";

/** The frame of every mode's picture. It says when the picture is being fetched, or cannot be. */
export function Figure({ outcome, children }: { outcome: Outcome<unknown>; children: ComponentChildren }) {
  return (
    <figure aria-label="Value" aria-busy={outcome.busy || (!outcome.value && !outcome.error)}>
      {children}
      {outcome.error && (
        <p class="figure-problem" role="alert">
          {outcome.error}
        </p>
      )}
    </figure>
  );
}

export function ChangeCount({ windowed }: { windowed: Windowed | undefined }) {
  if (!windowed?.changed) return null;
  const changed = windowed.changed.reduce((sum, each) => sum + each, 0);
  return (
    <span class="change-count">
      {count(changed)} of {counted(windowed.changed.length, "visible cell")} changed
    </span>
  );
}
