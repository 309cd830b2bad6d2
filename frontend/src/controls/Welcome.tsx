import { useMemo, useRef, useState } from "preact/hooks";
import type { Snippet } from "../api/types";
import { RecordedRuns } from "../comparing/RunPickers";
import { SavedList } from "../saved/SavedList";
import { Code } from "../source/Code";
import { highlight } from "../source/highlight";
import { recordedRuns } from "../state/comparing";
import { savedGroups, savedStops } from "../state/savedStops";
import { outage, state } from "../state/session";
import { Button } from "../widgets/Button";

/** The whole tab, until a program connects. */
export function Welcome() {
  if (!state.value) return <Unreached />;
  const { address } = state.value;
  const hasSaved = savedGroups.value.length > 0;
  const hasRuns = recordedRuns.value.length > 0;
  return (
    <div class="welcome">
      <div class={hasSaved || hasRuns ? "wide" : ""}>
        {hasRuns && <h1>Recorded runs</h1>}
        {hasRuns && <RecordedRuns />}
        {hasSaved && <h1>Saved stops</h1>}
        {(hasSaved || !!savedStops.value?.notices.length) && <SavedList />}
        <h1>
          {address
            ? "Waiting for a program"
            : hasSaved || hasRuns
              ? "To debug a running program"
              : "The debugger is not listening"}
        </h1>
        <p class="muted">
          {address
            ? `The debugger listens on ${address}. Attach a training program to set breakpoints on its tensors, watch its activations move, and find the line where a NaN is born.`
            : "This TensorBoard was started without --debugger_port, so no program can attach to it. Saved stops and recorded runs beneath this log directory, and programs that use Beholder with it, still appear here by themselves."}
        </p>
        <Snippets />
      </div>
    </div>
  );
}

/** No state has come yet. Behind a proxy none may ever come, and the server's reason names the remedy. */
function Unreached() {
  if (!outage.value) return null;
  const [reason, flag] = outage.value.split(/ (?=--debugger_)/);
  return (
    <div class="welcome" role="alert">
      <div>
        <h1>The tab cannot reach the debugger</h1>
        <p>{flag ? `${reason} this flag.` : reason}</p>
        {flag && <Copyable snippet={{ title: "Let this host in", language: "shell", code: flag }} />}
        <p class="muted">The tab reconnects by itself.</p>
      </div>
    </div>
  );
}

export function Snippets() {
  return (
    <>
      {state.value?.snippets.map((snippet) => (
        <Copyable key={snippet.title} snippet={snippet} />
      ))}
    </>
  );
}

function Copyable({ snippet: { title, language, code } }: { snippet: Snippet }) {
  const block = useRef<HTMLPreElement>(null);
  const [copied, setCopied] = useState(false);
  const lines = useMemo(() => highlight(code, language === "python"), [code, language]);
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(code);
    } catch {
      // A page served over plain HTTP from another machine has no clipboard API.
      if (block.current) getSelection()?.selectAllChildren(block.current);
      if (!document.execCommand("copy")) return;
    }
    setCopied(true);
    setTimeout(() => setCopied(false), 1500);
  };
  return (
    <section class="snippet" aria-label={title}>
      <header>
        <h3>{title}</h3>
        <Button onClick={copy}>{copied ? "Copied" : "Copy"}</Button>
      </header>
      <pre ref={block}>{lines.flatMap((pieces, at) => [at ? "\n" : "", <Code key={at} pieces={pieces} />])}</pre>
    </section>
  );
}
