import type { Filter, Named } from "./filter";
import type { Question, Report } from "./matcher";

const PATIENCE_SECONDS = 2;
const TOO_SLOW = `This regular expression was given up after ${PATIENCE_SECONDS} s. Avoid a repetition inside a repetition, as in (a+)+.`;

let worker: Worker | null = null;
let giveUp: ((reason: string) => void) | null = null;

/**
 * Gives the names that match, or the reason why they are not known. A new search ends the one under way.
 *
 * A regular expression can take exponential time, and nothing can interrupt one except ending its worker.
 */
export function search(rows: readonly Named[], filter: Filter): Promise<ReadonlySet<string> | string> {
  giveUp?.("Another search took its place.");
  worker ??= new Worker(new URL("matcher.js", import.meta.url));
  const own = worker;
  return new Promise((resolve) => {
    let deadline: number | undefined;
    const finish = (outcome: ReadonlySet<string> | string) => {
      clearTimeout(deadline);
      giveUp = own.onmessage = own.onerror = null;
      resolve(outcome);
    };
    const fail = (reason: string) => {
      own.terminate();
      worker = null;
      finish(reason);
    };
    giveUp = fail;
    own.onerror = (event) => {
      event.preventDefault();
      fail(`The search failed: ${event.message ?? "TensorBoard did not answer."}`);
    };
    own.onmessage = ({ data }: MessageEvent<Report>) => {
      if (data === "begun") deadline = setTimeout(fail, PATIENCE_SECONDS * 1000, TOO_SLOW);
      else finish(new Set(data));
    };
    own.postMessage({ rows: rows.map(({ name, op }) => ({ name, op })), filter } satisfies Question);
  });
}
