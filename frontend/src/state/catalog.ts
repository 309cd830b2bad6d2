import { computed } from "@preact/signals";
import { get } from "../api/client";
import type { Reading, SampleRow, TensorRow } from "../api/types";
import { fetched } from "./fetched";
import { aboutProgram, program } from "./session";

const listed = fetched(() =>
  aboutProgram(
    "tensors",
    (shown) => shown.catalog_version,
    (program) => get("tensors", { program }),
  ),
);
const read = fetched(() =>
  aboutProgram(
    "readings",
    (shown) => shown.readings_version,
    (program) => get("readings", { program }),
  ),
);

/** In execution order. */
export const tensors = computed<readonly TensorRow[]>(() => listed.value?.rows ?? []);
export const tensorsByName = computed(() => new Map(tensors.value.map((row) => [row.name, row])));

/** A running program moves on without the readings being fetched again, so its step is compared here too. */
export function isOlder(sample: SampleRow): boolean {
  return sample.is_older || sample.step !== program.value?.step;
}

export const hasFailed = computed(() => program.value?.last_stop?.reason === "exception");

export function readingOf(name: string): Reading | undefined {
  const readings = read.value?.by_name;
  return readings && Object.hasOwn(readings, name) ? readings[name] : undefined;
}
