import type { Finding } from "../api/types";
import { PlaceLink } from "../controls/PlaceLink";
import { breakpointsOn, editBreakpoints, isSame } from "../state/breakpoints";
import { tensorsByName } from "../state/catalog";
import { orComplain } from "../state/complaints";
import { select, visit } from "../state/selection";
import { counted } from "../text/numbers";
import { Button } from "../widgets/Button";
import { Icon } from "../widgets/Icon";

const TITLES: Record<Finding["rule"], string> = {
  dead_relu: "Dead ReLUs",
  saturated: "Saturated activation",
  vanishing_gradient: "Vanishing gradient",
  exploding_gradient: "Exploding gradient",
  no_gradient: "No gradient",
  never_changes: "Weight never changes",
  broadcast_loss: "Loss broadcasts",
  growing_graph: "Growing graph",
  retracing: "Retracing",
  unused_nonfinite: "Unused NaN or Inf",
  stale_gradients: "Stale gradients",
  double_softmax: "Double softmax",
  eval_mode: "Left in eval mode",
  ranks_differ: "Ranks differ",
  nonfinite_state: "Non-finite state",
  spike: "Spike",
  sees_future: "Sees the future",
  mixes_examples: "Mixes examples",
  sees_padding: "Sees padding",
  random_in_eval: "Random in evaluation",
  nothing_trained: "Nothing is trained",
  discarded_gradients: "Discarded gradients",
  rate_collapsed: "Learning rate collapsed",
  rounded_updates: "Updates are rounded away",
  checkpoint_not_loaded: "Checkpoint not loaded",
  first_loss: "First loss is too high",
  repeated_batches: "Repeated batches",
};

export function Findings({ findings }: { findings: readonly Finding[] }) {
  return (
    <ul class="findings" aria-label="Findings">
      {findings.map((finding) => (
        <Item key={`${finding.rule}:${finding.tensor}:${finding.line?.file}:${finding.line?.line}`} finding={finding} />
      ))}
    </ul>
  );
}

function Item({ finding: { rule, tensor, text, step, count, line, breakpoint } }: { finding: Finding }) {
  const made = !!breakpointsOn.value[breakpoint.action]
    .get(breakpoint.tensor)
    ?.some((point) => isSame(point, breakpoint));
  const show = () => {
    if (tensorsByName.value.has(tensor)) select(tensor);
    if (line) visit(line);
  };
  return (
    <li>
      <Icon name="warning" />
      <div class="grow">
        <div class="stop-line">
          <strong>{TITLES[rule]}</strong>
          <span class="muted">{count > 1 ? `${counted(count, "time")}, first at step ${step}` : `step ${step}`}</span>
          {line && <PlaceLink place={line} onClick={show} />}
        </div>
        {text}
      </div>
      <Button
        title={`Stop at ${breakpoint.tensor}${breakpoint.condition && ` if ${breakpoint.condition}`}`}
        disabled={made}
        onClick={() => void orComplain(editBreakpoints({ add: [breakpoint] }))}
      >
        {made ? "Breakpoint set" : "Make breakpoint"}
      </Button>
    </li>
  );
}
