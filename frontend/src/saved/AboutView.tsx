import { get } from "../api/client";
import type { About, RecentStep } from "../api/types";
import { Chart } from "../drawing/Chart";
import { useFetched } from "../state/fetched";
import { aboutProgram } from "../state/session";
import { brief, bytes, counted } from "../text/numbers";
import { Empty } from "../widgets/Empty";

const MEASURES = { loss: "Loss", gradient_norm: "Gradient norm", learning_rate: "Learning rate" } as const;
const KEYS = Object.keys(MEASURES) as (keyof typeof MEASURES)[];

/** Where a saved stop came from, and how the training went just before it. */
export function AboutView() {
  const about = useFetched(
    aboutProgram(
      "about",
      (shown) => shown.last_stop?.id ?? 0,
      (program) => get("about", { program }),
    ),
  );
  if (!about.value) return about.error ? <Empty title={about.error} /> : null;
  return (
    <section class="about" aria-label="About this stop">
      <Facts about={about.value} />
      <h3>The updates before it</h3>
      <Recent steps={about.value.recent} />
    </section>
  );
}

function Facts({ about }: { about: About }) {
  const when = new Date(about.time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "long" });
  const versions = Object.entries(about.versions).filter(([, version]) => version);
  return (
    <dl>
      <dt>Saved</dt>
      <dd>{[when, about.host].filter(Boolean).join(" on ")}</dd>
      <dt>Command</dt>
      <dd>
        <code>{about.command}</code>
      </dd>
      <dt>Run in</dt>
      <dd>
        <code>{about.directory}</code>
      </dd>
      <dt>Versions</dt>
      <dd>{versions.map((pair) => pair.join(" ")).join(" · ")}</dd>
      <dt>Folder</dt>
      <dd>
        <code>{about.path}</code> ({counted(about.values, "value")}, {bytes(about.bytes)})
      </dd>
    </dl>
  );
}

function Recent({ steps }: { steps: readonly RecentStep[] }) {
  if (!steps.length) return <p class="muted">None were recorded before this stop.</p>;
  const x = steps.map(({ step }) => step);
  // The numbers come from a file, and the chart would never finish its ticks for steps beyond exact counting.
  const isChartable = x.length > 1 && x.every(Number.isSafeInteger);
  const charted = isChartable ? KEYS.filter((key) => steps.some((each) => each[key] !== null)) : [];
  return (
    <>
      <div class="recent-charts">
        {charted.map((key) => (
          <Chart
            key={key}
            label={`${MEASURES[key]} over steps`}
            xLabel="step"
            x={x}
            series={[{ label: MEASURES[key], values: steps.map((each) => each[key]) }]}
          />
        ))}
      </div>
      <table aria-label="Recent updates">
        <thead>
          <tr>
            {["Step", ...Object.values(MEASURES)].map((title) => (
              <th key={title}>{title}</th>
            ))}
          </tr>
        </thead>
        <tbody>
          {steps.toReversed().map((each, at) => (
            <tr key={at}>
              <td>{each.step}</td>
              {KEYS.map((key) => (
                <td key={key}>{brief(each[key], 6)}</td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </>
  );
}
