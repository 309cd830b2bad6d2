import { editBreakpoints } from "../state/breakpoints";
import { complaint, orComplain } from "../state/complaints";
import { forgetLostBreakpoints, lostBreakpoints } from "../state/lostBreakpoints";
import { outage, program, state } from "../state/session";
import { counted } from "../text/numbers";
import { Button } from "../widgets/Button";
import { Icon } from "../widgets/Icon";
import { TracebackButton } from "./ExceptionCard";
import { hasQuit, Outliving } from "./Outliving";

function dismiss(): void {
  complaint.value = null;
}

/** Trouble between this page and TensorBoard. */
export function Alerts() {
  return (
    <>
      {outage.value && state.value && !hasQuit() && (
        <div class="notice severe" role="alert">
          <Icon name="warning" />
          {outage.value} What is on screen may be out of date. The tab reconnects by itself.
        </div>
      )}
      <Outliving />
      {!outage.value && <LostBreakpoints />}
      {complaint.value && !outage.value && (
        <div class="complaint" role="alert">
          {complaint.value}
          <Button kind="quiet" icon="close" label="Dismiss" onClick={dismiss} />
        </div>
      )}
    </>
  );
}

function LostBreakpoints() {
  const points = lostBreakpoints.value;
  if (!points.length) return null;
  const restore = () => void orComplain(editBreakpoints({ add: [...points] }));
  return (
    <div class="notice" role="alert">
      <Icon name="warning" />
      <span class="grow">
        TensorBoard was restarted, and lost {counted(points.length, "breakpoint")}.
        {!program.value && " Attach the program again to restore them."}
      </span>
      {program.value && <Button onClick={restore}>Restore</Button>}
      <Button kind="quiet" icon="close" label="Dismiss" onClick={forgetLostBreakpoints} />
    </div>
  );
}

/** How the program came to grief, and what the debugger cannot see in it or has changed. */
export function Notices() {
  const shown = program.value;
  if (!shown) return null;
  const detail = shown.detail.trim();
  const hasCard = !!shown.last_stop?.origin?.traceback;
  return (
    <section class="notices" aria-label="Notices">
      {detail && shown.status === "failed" && (
        <div class="notice severe">
          <Icon name="warning" />
          <span class={hasCard ? "grow clipped" : "grow"}>The program failed: {shown.headline || detail}</span>
          {shown.headline && !hasCard && <TracebackButton traceback={detail} />}
        </div>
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
