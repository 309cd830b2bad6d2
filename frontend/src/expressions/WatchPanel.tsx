import { useState } from "preact/hooks";
import { reasonOf } from "../api/client";
import { tensors } from "../state/catalog";
import { orComplain } from "../state/complaints";
import { computedName, openInViewer } from "../state/selection";
import { hasStops, program } from "../state/session";
import { setWatches, watchResults } from "../state/watches";
import { Button } from "../widgets/Button";
import { Panel } from "../widgets/Panel";
import { spell } from "./completion";
import { ExpressionInput } from "./ExpressionInput";

export function WatchPanel() {
  const [text, setText] = useState("");
  const [problem, setProblem] = useState<string | null>(null);
  if (!program.value || !hasStops.value) return null;
  const { watches } = program.value;
  const results = new Map(watchResults.value?.results.map((each) => [each.expression, each]));
  const weight = tensors.value.find((row) => row.kind === "weight");
  const type = (typed: string) => {
    setText(typed);
    setProblem(null);
  };
  const add = (event: Event) => {
    event.preventDefault();
    if (!text.trim()) return;
    setWatches([...watches, text.trim()]).then(
      () => setText((now) => (now === text ? "" : now)),
      (error) => setProblem(reasonOf(error)),
    );
  };
  const remove = (expression: string) => void orComplain(setWatches(watches.filter((each) => each !== expression)));
  return (
    <Panel title="Watch" badge={watches.length}>
      <ul class="watches">
        {watches.map((expression) => (
          <li key={expression}>
            <div class="grow">
              <button type="button" title="Copy into the field below" onClick={() => type(expression)}>
                {expression}
              </button>
              <output class={results.get(expression)?.failed ? "muted" : "result"} aria-label={expression}>
                {results.get(expression)?.result ?? "…"}
              </output>
              {results.get(expression)?.older && <div class="caveat">{results.get(expression)?.older}</div>}
            </div>
            <Button
              kind="quiet"
              icon="fit"
              label={`Open ${expression} in the viewer`}
              disabled={results.get(expression)?.failed !== false}
              onClick={() => openInViewer(computedName(expression))}
            />
            <Button kind="quiet" icon="close" label={`Remove ${expression}`} onClick={() => remove(expression)} />
          </li>
        ))}
      </ul>
      <form class="watch-form" onSubmit={add}>
        <ExpressionInput
          label="Add a watch expression"
          placeholder={weight ? `abs(${spell(weight.name)}).max()` : "Add an expression"}
          value={text}
          onInput={type}
        />
      </form>
      {problem && (
        <p class="hint problem" role="alert">
          {problem}
        </p>
      )}
    </Panel>
  );
}
