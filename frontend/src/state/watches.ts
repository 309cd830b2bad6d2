import { get, post } from "../api/client";
import { fetched } from "./fetched";
import { shownFrame } from "./selection";
import { aboutProgram, program, programId } from "./session";

export const watchResults = fetched(() =>
  program.value?.watches.length
    ? aboutProgram(
        "watches",
        (shown) =>
          JSON.stringify([
            shown.watches,
            shown.last_stop?.id,
            shown.readings_version,
            shown.step,
            shown.batch,
            shown.status,
            shownFrame.value,
          ]),
        (program) => get("watches", { program, frame: shownFrame.value }),
      )
    : null,
);

export function setWatches(watches: string[]): Promise<unknown> {
  return post("edit_watches", { watches }, programId.value);
}
