import { useMemo, useState } from "preact/hooks";
import { post } from "../api/client";
import type { Comparison, OtherDifference, Outcome, RunChoice } from "../api/types";
import { recordedRuns } from "../state/comparing";
import { useFetched } from "../state/fetched";
import { capitalised } from "../text/sentences";
import { Button } from "../widgets/Button";
import { Empty } from "../widgets/Empty";
import { Segments, WholeNumber } from "../widgets/fields";
import { Icon } from "../widgets/Icon";
import { ErrorChart } from "./ErrorChart";
import { ErrorList } from "./ErrorList";
import { type Choice, choiceOf, nearestChoice } from "./errors";
import { RunPickers } from "./RunPickers";
import { TensorPair } from "./TensorPair";

const PANES = ["Tensors", "Code and setup"] as const;

/** The whole tab, while two recorded runs are compared. */
export function ComparisonPage({ runs }: { runs: RunChoice }) {
  const times = [runs.a, runs.b].map((id) => recordedRuns.value.find((run) => run.id === id)?.time);
  const subject = JSON.stringify([runs, times]);
  const { value, error } = useFetched({ subject, version: 0, load: () => post("compare", runs) });
  return (
    <>
      <RunPickers choice={runs} />
      {value ? (
        <Compared key={subject} runs={runs} comparison={value} />
      ) : error ? (
        <Empty title="These runs cannot be compared">
          <p role="alert">{capitalised(error)}</p>
        </Empty>
      ) : (
        <Empty title="Comparing the runs…" />
      )}
    </>
  );
}

function Compared({ runs, comparison }: { runs: RunChoice; comparison: Comparison }) {
  const { rows, steps, outcome } = comparison;
  const first = useMemo(() => choiceOf(rows, comparison.first), [rows, comparison.first]);
  const [chosen, setChosen] = useState<Choice>(first ?? nearestChoice(rows, 0, 0));
  const [pane, setPane] = useState<(typeof PANES)[number]>("Tensors");
  const onChoose = (choice: Choice) => {
    setChosen(choice);
    setPane("Tensors");
  };
  const cell = rows[chosen.row]?.cells[chosen.step]?.id;
  const pair = useFetched(
    cell === undefined ? null : { subject: "", version: cell, load: () => post("compared_tensors", { runs, cell }) },
  );
  const shared = { comparison, first, chosen, onChoose };
  const chooseStep = (number: number) => {
    const step = Math.max(0, steps.indexOf(number));
    const hasStep = (row: (typeof rows)[number]) => !!row.cells[step];
    onChoose({ row: rows[chosen.row]?.cells[step] ? chosen.row : Math.max(0, rows.findIndex(hasStep)), step });
  };
  return (
    <>
      <Answer outcome={outcome} onShow={() => first && onChoose(first)} />
      <div class="columns comparison">
        <aside>
          <ErrorList {...shared} />
        </aside>
        <main>
          <header>
            <Segments label="Pane" value={pane} options={PANES} onChange={setPane} />
            <span class="muted grow clipped">{outcome.summary}</span>
            <span class="field">
              Step
              <WholeNumber
                label="Step"
                value={steps[chosen.step] ?? 0}
                min={steps[0] ?? 0}
                max={steps.at(-1) ?? 0}
                onChange={chooseStep}
              />
            </span>
          </header>
          {pane === "Tensors" ? (
            <>
              <ErrorChart {...shared} />
              {pair.error ? (
                <Empty title={pair.error} />
              ) : (
                pair.value && <TensorPair pair={pair.value} isExplained={cell === comparison.first} />
              )}
            </>
          ) : (
            <OtherDifferences sections={outcome.sections} />
          )}
        </main>
      </div>
    </>
  );
}

function Answer({ outcome: { first, headline, notices }, onShow }: { outcome: Outcome; onShow: () => void }) {
  return (
    <section class={`stop-card answer ${first ? "alarming" : "agreeing"}`} aria-label="Answer">
      <div class="stop-line">
        <strong>{first?.sentence ?? headline}</strong>
        {first && (
          <Button kind="link" title="Show the first difference" onClick={onShow}>
            {first.place}
          </Button>
        )}
      </div>
      {first && <p>{first.facts.join(" ")}</p>}
      {notices.map((text) => (
        <p key={text} class="caveat">
          <Icon name="warning" /> {text}
        </p>
      ))}
    </section>
  );
}

function OtherDifferences({ sections }: { sections: readonly OtherDifference[] }) {
  if (!sections.length) return <Empty title="The runs have the same layers, command line, versions and sources" />;
  const classOf = (line: string) => ({ "+": "good", "-": "problem", "@": "muted" })[line.charAt(0)] ?? "";
  return (
    <div class="other-differences">
      {sections.map(({ title, lines, is_patch }) => (
        <section key={title} aria-label={title}>
          <h3>{title}</h3>
          <pre>
            {lines.map((line, at) => (
              <div key={at} class={is_patch ? classOf(line) : ""}>
                {line}
              </div>
            ))}
          </pre>
        </section>
      ))}
    </div>
  );
}
