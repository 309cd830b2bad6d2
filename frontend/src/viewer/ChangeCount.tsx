import { count, counted } from "../text/numbers";
import { sizeOf } from "../text/tensors";
import { type Scene, useQuery } from "./scene";

/** It counts over the whole slice, since what has changed may be off screen. */
export function ChangeCount({ scene: { subject, sample, previous, measured } }: { scene: Scene }) {
  const { value, error } = useQuery(
    `${subject}:${sample.id}:${previous?.id}`,
    previous && { sample: sample.id, earlier: previous.id, slicing: measured, query: { type: "statistics" } },
  );
  return (
    <p class="bar change-count">
      {value ? `${count(value.counts[0] ?? 0)} of ${counted(sizeOf(value.shape), "element")} changed` : error}
    </p>
  );
}
