import { computed, effect, type ReadonlySignal, signal, untracked } from "@preact/signals";
import { useLayoutEffect, useMemo } from "preact/hooks";
import { reasonOf } from "../api/client";

/** A reply about another `subject` is never shown. One of an older `version` is, until the new one comes. */
export interface Wanted<T> {
  subject: string;
  version: string | number;
  load: () => Promise<T>;
}

export interface Outcome<T> {
  value: T | undefined;
  error: string | null;
  busy: boolean;
}

/** Keeps one request under way per subject. Versions that are overtaken while they wait are never asked for. */
export class Fetcher<T> {
  private readonly result = signal<{ to: Wanted<T>; value: T | undefined; error: string | null } | null>(null);
  private wanted: Wanted<T> | null = null;
  private loading: Wanted<T> | null = null;

  want(wanted: Wanted<T> | null): void {
    if (isSame(wanted, this.wanted)) return;
    this.wanted = wanted;
    if (wanted && this.loading?.subject !== wanted.subject) void this.load(wanted);
  }

  outcome(wanted: Wanted<T> | null): Outcome<T> {
    const result = this.result.value;
    if (!result || result.to.subject !== wanted?.subject) return { value: undefined, error: null, busy: !!wanted };
    const current = isSame(result.to, wanted);
    return { value: result.value, error: current ? result.error : null, busy: !current };
  }

  private async load(asked: Wanted<T>): Promise<void> {
    this.loading = asked;
    const last = this.result.peek();
    let value = last?.to.subject === asked.subject ? last.value : undefined;
    let error = null;
    try {
      value = await asked.load();
    } catch (failure) {
      error = reasonOf(failure);
    }
    if (this.loading !== asked) return;
    this.loading = null;
    this.result.value = { to: asked, value, error };
    if (!this.loading && this.wanted && !isSame(this.wanted, asked)) void this.load(this.wanted);
  }
}

function isSame<T>(one: Wanted<T> | null, other: Wanted<T> | null): boolean {
  return one?.subject === other?.subject && one?.version === other?.version;
}

/** For as long as the page lives. `describe` may read signals. */
export function fetched<T>(describe: () => Wanted<T> | null): ReadonlySignal<T | undefined> {
  const fetcher = new Fetcher<T>();
  const wanted = computed(describe);
  effect(() => {
    const now = wanted.value;
    untracked(() => fetcher.want(now));
  });
  return computed(() => fetcher.outcome(wanted.value).value);
}

export function useFetched<T>(wanted: Wanted<T> | null): Outcome<T> {
  const fetcher = useMemo(() => new Fetcher<T>(), []);
  // A plain effect would wait for the next paint, at every link of a chain of requests.
  useLayoutEffect(() => fetcher.want(wanted));
  useLayoutEffect(() => () => fetcher.want(null), [fetcher]);
  return fetcher.outcome(wanted);
}
