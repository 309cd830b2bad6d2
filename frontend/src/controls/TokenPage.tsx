import { useState } from "preact/hooks";
import { logIn } from "../api/client";
import { outage, refresh } from "../state/session";

/** The whole tab, for a browser that is not the owner's on TensorBoard's own machine. */
export function TokenPage() {
  const [isWrong, setWrong] = useState(false);
  const submit = async (event: SubmitEvent) => {
    event.preventDefault();
    const typed = String(new FormData(event.currentTarget as HTMLFormElement).get("token"));
    setWrong(!(await logIn(typed.replace(/^.*[?&]token=/, "").trim())));
    refresh();
  };
  return (
    <div class="welcome">
      <div>
        <h1>The debugger needs its token</h1>
        <p role="alert">{outage.value}</p>
        <form class="token" onSubmit={submit}>
          <input name="token" aria-label="Link or token" placeholder="Link or token" autocomplete="off" required />
          <button type="submit" class="button primary">
            Open
          </button>
        </form>
        <p class={isWrong ? "problem" : "muted"} role="status">
          {isWrong && "That did not let this browser in. "}
          Open the link, or paste it here. Each start of TensorBoard makes a new one.
        </p>
      </div>
    </div>
  );
}
