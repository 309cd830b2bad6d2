import type { Checklist, Examined, ProgramState, Stop } from "../api/types";
import { run } from "../controls/actions";
import { canResume } from "../state/commands";
import { isConnected } from "../state/following";
import { capitalised } from "../text/sentences";
import { Button } from "../widgets/Button";
import { Icon, type IconName } from "../widgets/Icon";
import { PASSED, TITLES } from "./titles";

const PURPOSE =
  "Tests on one batch whether the model sees the future or padding, mixes examples, or is random in evaluation.";
const GROUPS: [Examined["outcome"], string, IconName][] = [
  ["passed", "Passed", "check"],
  ["not_examined", "Could not be examined", "warning"],
  ["not_applicable", "Does not apply", "minus"],
];

function titleAt(stop: Stop | null): string {
  if (stop?.reason === "examined") return "Run the experiments again on this batch. No weight changes.";
  const start = stop?.origin?.can_skip ? "Skip this update, run" : "Run";
  return `${start} past any breakpoints to just before the next update, experiment on its batch, and stop there. No weight changes, except that a step which is under way may have to finish first.`;
}

export function ExperimentBar({ shown, checklist }: { shown: ProgramState; checklist: Checklist | null }) {
  const { why_not, is_awaited, running } = shown.experiments;
  const isBusy = is_awaited && isConnected(shown) && !shown.stop;
  const canRun = shown.capabilities.runs_experiments && isConnected(shown);
  const refusal = why_not && !isBusy ? `${capitalised(why_not)}.` : "";
  const last = checklist ? `The experiments are of step ${checklist.step}.` : canRun ? PURPOSE : "";
  return (
    <div class="bar experiments">
      <Button
        icon="flask"
        title={refusal || titleAt(shown.stop)}
        disabled={!!why_not || !canResume.value}
        onClick={() => run({ action: "examine" })}
      >
        Run experiments
      </Button>
      <p class="grow muted" role="status" aria-label="Experiments">
        {isBusy ? (
          <>
            <progress max={running?.count} value={running?.done} aria-label="Progress" />
            {running
              ? `${running.done + 1} of ${running.count}: ${TITLES[running.rule]}?`
              : "Running to the next update…"}
          </>
        ) : is_awaited ? (
          <span class="caveat">
            Nothing was examined: the program {shown.stop ? "stopped" : "ended"} before it came to an update to
            experiment on. {checklist && last}
          </span>
        ) : (
          `${last} ${refusal}`
        )}
      </p>
    </div>
  );
}

/** What the experiments have come to, apart from their findings. */
export function Outcomes({ checklist: { results } }: { checklist: Checklist }) {
  return GROUPS.map(([outcome, heading, icon]) => {
    const own = results.filter((each) => each.outcome === outcome);
    if (!own.length) return null;
    return (
      <section key={outcome} class={`outcomes ${outcome}`}>
        <h3>{heading}</h3>
        <ul aria-label={heading}>
          {own.map(({ rule, text }) => (
            <li key={rule}>
              <Icon name={icon} />
              <p>
                <strong>{(outcome === "passed" && PASSED[rule]) || TITLES[rule]}</strong>
                <span class="muted">{text && `: ${text}.`}</span>
              </p>
            </li>
          ))}
        </ul>
      </section>
    );
  });
}
