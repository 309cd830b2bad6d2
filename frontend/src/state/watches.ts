import { get, post } from "../api/client";
import { fetched } from "./fetched";
import { aboutProgram, program, programId } from "./session";

export const watchResults = fetched(() =>
  program.value?.watches.length
    ? aboutProgram(
        "watches",
        (shown) =>
          JSON.stringify([shown.watches, shown.last_stop?.id, shown.readings_version, shown.step, shown.batch]),
        (program) => get("watches", { program }),
      )
    : null,
);

export function setWatches(watches: string[]): Promise<unknown> {
  return post("edit_watches", { watches }, programId.value);
}
