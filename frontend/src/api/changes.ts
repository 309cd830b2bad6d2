import { get, urlOf } from "./client";

const RETRY_MS = 1000;
const SHORT_POLL_MS = 250;
const LONG_POLL_SECONDS = 30;

type Listener = (lost: boolean) => void;

export const delay = (milliseconds: number) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * Calls `onChange` whenever the server's state may have changed, or the server is lost.
 *
 * A browser opens six connections to one host, so a long poll in each of six tabs would stall them all.
 * The tab that holds the lock polls for the rest. Web Locks need HTTPS or localhost; elsewhere each tab
 * asks briefly and often.
 */
export function followChanges(onChange: Listener): void {
  if (!navigator.locks) {
    void poll(onChange, false);
    return;
  }
  const name = urlOf("changes");
  const channel = new BroadcastChannel(name);
  channel.onmessage = (message) => onChange(message.data);
  const announce = (lost: boolean) => {
    onChange(lost);
    channel.postMessage(lost);
  };
  navigator.locks.request(name, () => poll(announce, true)).catch(() => poll(onChange, false));
}

async function poll(onChange: Listener, long: boolean): Promise<never> {
  let seen = -1;
  for (;;) {
    try {
      const { version } = await get("changes", { after: long ? seen : -1 }, LONG_POLL_SECONDS);
      if (version !== seen) onChange(false);
      seen = version;
      if (!long) await delay(SHORT_POLL_MS);
    } catch {
      seen = -1;
      onChange(true);
      await delay(RETRY_MS);
    }
  }
}
