import type { Summary } from "../api/types";
import { briefAmong, count } from "../text/numbers";
import { countsText, spreadText } from "../text/tensors";
import { gradientOf, type Scale } from "./colours";
import { MARK_NAMES, MARK_ORDER, MARK_PATHS, type Mark, markColour, markInk } from "./marks";

export function ColourBar({
  scale,
  digits = 3,
  textOf = briefAmong([scale.low, scale.high], digits),
}: {
  scale: Scale;
  digits?: number;
  textOf?: (end: number) => string;
}) {
  const [low, high] = [textOf(scale.low), textOf(scale.high)];
  return (
    <span class="colour-bar" role="img" aria-label={`Colours from ${low} to ${high}`}>
      {low}
      <i style={{ background: gradientOf(scale.map) }} />
      {high}
    </span>
  );
}

export function MarkSign({ mark }: { mark: Mark }) {
  return (
    <svg class="mark" viewBox="-5 -5 10 10" aria-hidden="true" style={{ background: markColour(mark) }}>
      <path d={MARK_PATHS[mark]} stroke={markInk(mark)} />
    </svg>
  );
}

/** How many NaNs and Infs there are. It is also the key to their marks. */
export function MarkCounts({ summary }: { summary: Summary }) {
  return (
    <>
      {MARK_ORDER.filter((mark) => summary[mark]).map((mark) => (
        <span key={mark} class="mark-count">
          <MarkSign mark={mark} />
          {count(summary[mark])} {MARK_NAMES[mark]}
        </span>
      ))}
    </>
  );
}

/** The shares of negative, zero and positive elements, and a mark for each kind that is not finite. */
export function HealthPill({ summary, older }: { summary: Summary; older?: string | null }) {
  const counts = `${older ? `From ${older}: ` : ""}${countsText(summary)}`;
  return (
    <span
      class={`pill ${older ? "older" : ""}`}
      role="img"
      aria-label={counts}
      title={`${counts}\n${spreadText(summary)}`}
    >
      {(["negative", "zero", "positive"] as const).map((sign) => (
        <i key={sign} class={sign} style={{ flexGrow: summary[sign] }} />
      ))}
      {MARK_ORDER.map((mark) => summary[mark] > 0 && <MarkSign key={mark} mark={mark} />)}
    </span>
  );
}
