import type { ComponentChildren } from "preact";
import type { Outcome } from "../state/fetched";
import { count, counted } from "../text/numbers";
import { sizeOf } from "../text/tensors";
import { type Scene, useQuery } from "./scene";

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

/** It counts over the whole slice, since what has changed may be off screen. */
export function ChangeCount({ scene: { subject, sample, previous, measured } }: { scene: Scene }) {
  const { value, error } = useQuery(
    `${subject}:${sample.id}:${previous?.id}`,
    previous && { sample: sample.id, earlier: previous.id, slicing: measured, query: { type: "statistics" } },
  );
  return (
    <span class="change-count">
      {value ? `${count(value.counts[0] ?? 0)} of ${counted(sizeOf(value.shape), "element")} changed` : error}
    </span>
  );
}
