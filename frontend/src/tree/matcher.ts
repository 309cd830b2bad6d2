// This is a script of its own, which `search` runs as a worker.
import { type Filter, matching, type Named } from "./filter";

export interface Question {
  rows: Named[];
  filter: Filter;
}

/** The worker first says that it has begun, and then gives the names that match. */
export type Report = "begun" | string[];

const report = (message: Report) => postMessage(message);

addEventListener("message", ({ data }: MessageEvent<Question>) => {
  report("begun");
  report(matching(data.rows, data.filter).map((row) => row.name));
});
