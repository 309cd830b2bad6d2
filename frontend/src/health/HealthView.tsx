import { useEffect, useState } from "preact/hooks";
import { get } from "../api/client";
import { run } from "../controls/actions";
import { visible } from "../host/frame";
import { canResume } from "../state/commands";
import { useFetched } from "../state/fetched";
import { isConnected } from "../state/following";
import { aboutProgram, isSaved, program } from "../state/session";
import { counted } from "../text/numbers";
import { Button } from "../widgets/Button";
import { Empty } from "../widgets/Empty";
import { Icon } from "../widgets/Icon";
import { ExperimentBar, Outcomes } from "./Experiments";
import { Findings } from "./Findings";
import { Heatmaps } from "./Heatmaps";

const POLL_MS = 1000;

/** Asking is what keeps the program sampled, so this asks only while it is on screen. */
export function HealthView() {
  const [polls, setPolls] = useState(0);
  const polling = visible.value && !!program.value && isConnected(program.value);
  useEffect(() => {
    if (!polling) return;
    const timer = setInterval(() => setPolls((count) => count + 1), POLL_MS);
    return () => clearInterval(timer);
  }, [polling]);
  const { value: health, error } = useFetched(
    aboutProgram(
      "health",
      (shown) => `${polls}:${polling}:${shown.finding_count}:${shown.stop?.id}`,
      (program) => get("health", { program }),
    ),
  );
  if (!health || !program.value) return error ? <Empty title={error} /> : null;
  const { findings, checklist } = health;
  const sampled = health.steps.length;
  const spoiled = health.rows.filter((row) => row.nonfinite.at(-1)).map((row) => row.layer);
  return (
    <div class="health">
      <ExperimentBar shown={program.value} checklist={checklist} />
      {spoiled.length > 0 && <Spoiled layers={spoiled} step={health.steps.at(-1) ?? 0} />}
      <div class={`checklist ${checklist ? "examined" : ""}`}>
        {findings.length > 0 && <Findings findings={findings} />}
        {!findings.length && !spoiled.length && sampled > 0 && (
          <p class="bar muted">No findings in {counted(sampled, "sampled step")}.</p>
        )}
        {checklist && <Outcomes checklist={checklist} />}
      </div>
      {isSaved.value ? null : health.unsupported ? (
        <Empty title="This program's layers cannot be sampled">
          <p>{health.unsupported}</p>
        </Empty>
      ) : sampled ? (
        <Heatmaps health={health} />
      ) : (
        !checklist && <NotSampled connected={polling} />
      )}
    </div>
  );
}

/** No rule can judge a NaN, so their silence must not pass for health. */
function Spoiled({ layers, step }: { layers: readonly string[]; step: number }) {
  return (
    <div class="notice severe" role="alert">
      <Icon name="warning" />
      <span class="grow">
        {counted(layers.length, "layer")} had a NaN or an Inf at step {step}, beginning with {layers[0]}. Run until NaN
        finds where one is born, if it is armed before that step.
      </span>
    </div>
  );
}

function NotSampled({ connected }: { connected: boolean }) {
  return (
    <Empty title="No steps sampled yet">
      <p>
        Layers are sampled while the program trains and this view is open, and now and then under Run until NaN.
        {!connected && " Run the program again, and open Health while it trains."}
      </p>
      {canResume.value && <Button onClick={() => run({ action: "continue" })}>Keep training</Button>}
    </Empty>
  );
}
