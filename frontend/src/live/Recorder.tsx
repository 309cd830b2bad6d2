import { useEffect } from "preact/hooks";
import { post, urlOf } from "../api/client";
import { SMALL_FONT } from "../drawing/canvas";
import { orComplain } from "../state/complaints";
import { isConnected } from "../state/following";
import { program, programId } from "../state/session";
import { shorten } from "../text/names";
import { counted } from "../text/numbers";
import { Button } from "../widgets/Button";
import { Icon } from "../widgets/Icon";
import { fitsIn } from "../widgets/Name";
import type { Placed } from "./cards";
import { type Settings, settingsFor } from "./choices";
import { tensorNames } from "./SectionCard";

// A recording's titles are a little larger than the font that they are measured in here.
const TITLE_SHARE = 0.82;

/** What this window has last asked to be recorded, if the recording is its own. */
let recorded: string | null = null;

function record(settings: Settings, page: readonly Placed[]): void {
  recorded = JSON.stringify([settings, page]);
  const cards = page.map((card) => ({
    ...card,
    title: shorten(card.name, tensorNames.value, fitsIn(card.width * TITLE_SHARE, SMALL_FONT)),
  }));
  void orComplain(post("record", { settings, cards }, programId.value));
}

function stop(): void {
  recorded = null;
  void orComplain(post("record", { settings: null }, programId.value));
}

/** A recording follows the window that has started it: its settings, its scrolling and its layout. */
export function RecordButton({ page }: { page: readonly Placed[] }) {
  const settings = settingsFor(page.map((card) => card.name));
  const shown = program.value;
  const running = !!shown?.recording?.running;
  const able = !!shown && isConnected(shown) && settings.fps > 0 && settings.tensors.length > 0;
  useEffect(() => {
    if (running && able && recorded !== null && recorded !== JSON.stringify([settings, page])) record(settings, page);
  });
  useEffect(
    () => () => {
      if (running && !program.peek()?.recording?.running) recorded = null;
    },
    [running],
  );
  return (
    <Button
      title="Write the cards on screen to a video in the log directory"
      disabled={!running && !able}
      onClick={() => (running ? stop() : record(settings, page))}
    >
      <i class={`light failed ${running ? "square" : ""}`} />
      {running ? "Stop recording" : "Record"}
    </Button>
  );
}

export function Recordings() {
  const recording = program.value?.recording;
  if (!recording) return null;
  const { running, frames, dropped, files, error, notes } = recording;
  const links = files.toReversed().map((file) => (
    <a key={file} href={urlOf("recording", { program: programId.value, file })} download>
      <Icon name="download" /> {file}
    </a>
  ));
  return (
    <div class="bar wrapping recordings" role="group" aria-label="Recording">
      {(running || frames > 0) && (
        <span class="muted">
          {running ? "Recording" : "Recorded"} {counted(frames, "frame")}
          {dropped > 0 && `, ${dropped} dropped`}
        </span>
      )}
      {links[0]}
      {error && (
        <span class="problem" role="alert">
          {error}
        </span>
      )}
      {notes.map((note) => (
        <span key={note} class="caveat">
          {note}
        </span>
      ))}
      {links.slice(1)}
    </div>
  );
}
