import { useEffect, useRef } from "preact/hooks";
import { post, urlOf } from "../api/client";
import { orComplain } from "../state/complaints";
import { isConnected } from "../state/following";
import { program, programId } from "../state/session";
import { counted } from "../text/numbers";
import { Button } from "../widgets/Button";
import { Icon } from "../widgets/Icon";
import type { Settings } from "./choices";

function record(settings: Settings | null): void {
  void orComplain(post("record", { settings }, programId.value));
}

/** The recording follows the settings, but not the scrolling: each change of its size starts a new file. */
export function RecordButton({ settings, source }: { settings: Settings; source: string }) {
  const shown = program.value;
  const running = !!shown?.recording?.running;
  const chosen = JSON.stringify({ ...settings, tensors: source });
  const recorded = useRef(chosen);
  useEffect(() => {
    if (running && chosen !== recorded.current && settings.fps && settings.tensors.length) record(settings);
    recorded.current = chosen;
  });
  const able = !!shown && isConnected(shown) && settings.fps > 0 && settings.tensors.length > 0;
  return (
    <Button
      title="Write the sections on screen to a video in the log directory"
      disabled={!running && !able}
      onClick={() => record(running ? null : settings)}
    >
      <i class={`light failed ${running ? "square" : ""}`} />
      {running ? "Stop recording" : "Record"}
    </Button>
  );
}

export function Recordings() {
  const recording = program.value?.recording;
  if (!recording) return null;
  const { running, frames, dropped, files, error } = recording;
  return (
    <div class="bar wrapping recordings" role="group" aria-label="Recording">
      {(running || frames > 0) && (
        <span class="muted">
          {running ? "Recording" : "Recorded"} {counted(frames, "frame")}
          {dropped > 0 && `, ${dropped} dropped`}
        </span>
      )}
      {files.map((file) => (
        <a key={file} href={urlOf("recording", { program: programId.value, file })} download>
          <Icon name="download" /> {file}
        </a>
      ))}
      {error && (
        <span class="problem" role="alert">
          {error}
        </span>
      )}
    </div>
  );
}
