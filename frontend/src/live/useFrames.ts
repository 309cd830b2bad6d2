import { useEffect, useRef, useState } from "preact/hooks";
import { delay } from "../api/changes";
import { post, reasonOf } from "../api/client";
import type { Frame } from "../api/types";
import { visible } from "../host/frame";
import { isConnected } from "../state/following";
import { program, programId } from "../state/session";
import type { Settings } from "./choices";

export const VIEWER = Math.random().toString(36).slice(2);
const RETRY_MS = 1000;
const IDLE_MS = 200;
const EAGER_TRIES = 3;

export interface Frames {
  frame: Frame | null;
  number: number;
  oldest: number;
  newest: number;
  problem: string | null;
}

/**
 * The newest frame, or the one numbered `at`. The program captures frames only while they are asked for,
 * so scrubbing, freezing and hiding the view all stop the capture.
 */
export function useFrames(settings: Settings, at: number | null): Frames {
  const [frames, setFrames] = useState<Frames>({ frame: null, number: 0, oldest: 0, newest: 0, problem: null });
  const shown = useRef(0);
  const id = programId.value;
  const watching = visible.value && settings.tensors.length > 0;
  const connected = !!program.value && isConnected(program.value);
  // Colours are applied here, so a change of them needs no request.
  const asked = JSON.stringify({ ...settings, colours: undefined, fps: at === null ? settings.fps : 0 });

  useEffect(() => {
    if (!watching) return;
    const settings: Omit<Settings, "colours"> = JSON.parse(asked);
    const held = at ?? (settings.fps ? null : shown.current || null);
    let over = false;
    const poll = async () => {
      let [seen, misses, due] = [0, 0, performance.now()];
      let painted: Promise<number> | undefined;
      while (!over) {
        try {
          const { frame, ...numbers } = await post("live", { viewer: VIEWER, settings, seen, at: held }, id);
          // A frame that is drawn before the last one was painted would only be work thrown away.
          await painted;
          if (over) return;
          if (frame) {
            painted = new Promise(requestAnimationFrame);
            seen = shown.current = numbers.number;
            setFrames({ frame, ...numbers, problem: null });
          }
          if (!settings.fps || !connected) return;
          misses = frame ? 0 : misses + 1;
          due = Math.max(performance.now(), due + pause(1000 / settings.fps, misses));
          // When it is already due, the next frame is fetched while this one is drawn.
          if (due > performance.now()) await delay(due - performance.now());
        } catch (error) {
          setFrames((old) => ({ ...old, problem: reasonOf(error) }));
          await delay(RETRY_MS);
          seen = 0;
        }
      }
    };
    void poll();
    return () => {
      over = true;
    };
  }, [asked, at, id, watching, connected]);
  return frames;
}

/** Asking just too early would lose a whole frame, so a miss is retried soon. A paused program is asked less. */
function pause(interval: number, misses: number): number {
  if (misses > 0 && misses <= EAGER_TRIES) return interval / 4;
  return program.peek()?.status === "paused" ? Math.max(interval, IDLE_MS) : interval * 0.9;
}
