import type { ComponentChildren } from "preact";
import type { Outcome } from "../state/fetched";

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
