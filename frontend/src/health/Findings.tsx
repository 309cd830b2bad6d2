import type { Finding } from "../api/types";
import { PlaceLink } from "../controls/PlaceLink";
import { breakpointsOn, editBreakpoints, isSame } from "../state/breakpoints";
import { tensorsByName } from "../state/catalog";
import { orComplain } from "../state/complaints";
import { select, visit } from "../state/selection";
import { isSaved } from "../state/session";
import { counted } from "../text/numbers";
import { Button } from "../widgets/Button";
import { Icon } from "../widgets/Icon";
import { LeakFigure } from "./LeakFigure";
import { TITLES } from "./titles";

export function Findings({ findings }: { findings: readonly Finding[] }) {
  return (
    <ul class="findings" aria-label="Findings">
      {findings.map((finding) => (
        <Item key={`${finding.rule}:${finding.tensor}:${finding.line?.file}:${finding.line?.line}`} finding={finding} />
      ))}
    </ul>
  );
}

/** The agent's sentences put code between backticks. */
function withCode(text: string) {
  return text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? <code key={at}>{part}</code> : part));
}

function Item({ finding }: { finding: Finding }) {
  const { rule, tensor, layer, text, remedy, leak, step, count, line, breakpoint } = finding;
  const made = !!breakpointsOn.value[breakpoint.action]
    .get(breakpoint.tensor)
    ?.some((point) => isSame(point, breakpoint));
  const show = () => {
    const listed = [tensor, layer].find((name) => tensorsByName.value.has(name));
    if (listed) select(listed);
    if (line) visit(line);
  };
  return (
    <li>
      <header>
        <Icon name="warning" />
        <div class="stop-line grow">
          <strong>{TITLES[rule]}</strong>
          <span class="muted">{count > 1 ? `${counted(count, "time")}, first at step ${step}` : `step ${step}`}</span>
          {line && <PlaceLink place={line} onClick={show} />}
        </div>
        <Button
          title={`Stop at ${breakpoint.tensor}${breakpoint.condition && ` if ${breakpoint.condition}`}`}
          disabled={made || isSaved.value}
          onClick={() => void orComplain(editBreakpoints({ add: [breakpoint] }))}
        >
          {made ? "Breakpoint set" : "Make breakpoint"}
        </Button>
      </header>
      <p>{withCode(text)}</p>
      {remedy && (
        <p>
          <b>Remedy:</b> {withCode(remedy)}
        </p>
      )}
      {leak && <LeakFigure map={leak} />}
    </li>
  );
}
