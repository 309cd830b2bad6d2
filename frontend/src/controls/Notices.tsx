import { complaint } from "../state/complaints";
import { outage, program } from "../state/session";
import { Button } from "../widgets/Button";
import { Icon } from "../widgets/Icon";

function dismiss(): void {
  complaint.value = null;
}

/** Trouble between this page and TensorBoard. */
export function Alerts() {
  return (
    <>
      {outage.value && (
        <div class="notice severe" role="alert">
          <Icon name="warning" />
          {outage.value} What is on screen may be out of date. The tab reconnects by itself.
        </div>
      )}
      {complaint.value && !outage.value && (
        <div class="complaint" role="alert">
          {complaint.value}
          <Button kind="quiet" icon="close" label="Dismiss" onClick={dismiss} />
        </div>
      )}
    </>
  );
}

/** How the program came to grief, and what the debugger cannot see in it or has changed. */
export function Notices() {
  const shown = program.value;
  if (!shown) return null;
  const detail = shown.detail.trim();
  return (
    <section class="notices" aria-label="Notices">
      {detail && shown.status === "failed" && (
        <details class="notice severe" open>
          <summary class="clipped">The program failed: {detail.split("\n").at(-1)}</summary>
          <pre>{detail}</pre>
        </details>
      )}
      {[...(detail && shown.status !== "failed" ? [detail] : []), ...shown.notices].map((text) => (
        <div key={text} class="notice">
          <Icon name="warning" />
          {text}
        </div>
      ))}
    </section>
  );
}
