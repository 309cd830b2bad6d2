import { computed, signal } from "@preact/signals";
import type { TensorRow } from "../api/types";
import { tensors } from "../state/catalog";
import { fetched } from "../state/fetched";
import { matching, readFilter } from "./filter";
import { search } from "./search";

interface Filtered {
  rows: readonly TensorRow[];
  /** Why the filter hides nothing. */
  problem?: string;
}

export const filterText = signal("");
export const asRegex = signal(false);

const filter = computed(() => readFilter(filterText.value, asRegex.value));
const userPattern = computed(() => (asRegex.value && typeof filter.value === "object" ? filter.value : null));

let searches = 0;
const found = fetched(() => {
  const wanted = userPattern.value;
  const rows = tensors.value;
  return wanted && { subject: filterText.value, version: ++searches, load: () => search(rows, wanted) };
});

/** While this is so, the list still shows what the previous regular expression found. */
export const isSearching = computed(() => !!userPattern.value && found.value === undefined);

let latest: ReadonlySet<string> | string | undefined;
const names = computed(() => {
  latest = userPattern.value ? (found.value ?? latest) : undefined;
  return latest;
});

export const filtered = computed<Filtered>(() => {
  const rows = tensors.value;
  const outcome = names.value;
  if (typeof outcome === "string") return { rows, problem: outcome };
  if (outcome) return { rows: rows.filter((row) => outcome.has(row.name)) };
  const wanted = filter.value;
  if (typeof wanted === "string") return { rows, problem: wanted };
  return { rows: wanted && !asRegex.value ? matching(rows, wanted) : rows };
});
