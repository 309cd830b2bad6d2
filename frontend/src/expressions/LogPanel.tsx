import { useLayoutEffect, useRef } from "preact/hooks";
import { get } from "../api/client";
import { useFetched } from "../state/fetched";
import { aboutProgram, program } from "../state/session";
import { counted } from "../text/numbers";
import { Panel } from "../widgets/Panel";

export function LogPanel() {
  if (!program.value?.capabilities.can_pause) return null;
  const logged = program.value.log_version;
  return (
    <Panel title="Log" badge={logged} startsOpen={logged > 0}>
      {logged ? <Lines /> : <p class="hint">Right-click a tensor and add a log point to print here without pausing.</p>}
    </Panel>
  );
}

/** The server keeps a bounded number of lines. They wrap, so that a long value can be read whole. */
function Lines() {
  const list = useRef<HTMLDivElement>(null);
  const atEnd = useRef(true);
  const log = useFetched(
    aboutProgram(
      "log",
      (shown) => shown.log_version,
      (program) => get("log", { program }),
    ),
  ).value;
  useLayoutEffect(() => {
    if (log && atEnd.current) list.current?.scrollTo(0, list.current.scrollHeight);
  }, [log]);
  const onScroll = (event: Event) => {
    const { scrollTop, clientHeight, scrollHeight } = event.currentTarget as HTMLElement;
    atEnd.current = scrollTop + clientHeight >= scrollHeight - 8;
  };
  return (
    <div ref={list} class="log" role="log" aria-live="off" onScroll={onScroll}>
      {!!log?.dropped && <div class="muted">{counted(log.dropped, "earlier line")} dropped</div>}
      {log?.lines.map(({ when, text }, at) => (
        <div key={log.dropped + at}>
          <span class="muted">{when}</span> {text}
        </div>
      ))}
    </div>
  );
}
