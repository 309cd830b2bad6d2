import { signal } from "@preact/signals";
import { post } from "../api/client";
import { orComplain } from "../state/complaints";
import { state } from "../state/session";
import { Button } from "../widgets/Button";

const quitServer = signal<number | null>(null);

/** The user has ended this TensorBoard, so its silence is no outage. */
export function hasQuit(): boolean {
  return quitServer.value === state.value?.server;
}

async function quit(): Promise<void> {
  const server = state.value?.server ?? null;
  await post("quit", {});
  quitServer.value = server;
}

/** The TensorBoard that `tb-debugger run` has started stays after a program that failed, until the user is done. */
export function Outliving() {
  if (!state.value?.can_quit) return null;
  return (
    <div class="notice" role="status" aria-label="TensorBoard">
      <span class="grow">
        {hasQuit()
          ? "TensorBoard has ended. You can close this page."
          : "The program has exited. TensorBoard stays while this page is open, and for an hour after."}
      </span>
      {!hasQuit() && <Button onClick={() => void orComplain(quit())}>Quit TensorBoard</Button>}
    </div>
  );
}
