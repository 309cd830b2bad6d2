import type { ProgramRow, SavedRow } from "../api/types";
import { groupOf, isConnected } from "../state/following";
import { savedParts } from "../state/savedStops";
import { pickProgram, program, programId, ranks, state } from "../state/session";
import { Select } from "../widgets/fields";
import { rankText, STATUS_WORDS, startText } from "./wording";

const MOST_RANK_BUTTONS = 8;
const LONGEST_ARGUMENTS = 120;

/** The ranks of a job are one entry. */
export function ProgramPicker() {
  const programs = state.value?.programs ?? [];
  const entries = new Map<string, string>();
  let current = "";
  for (const each of programs.toReversed()) {
    const group = groupOf(programs, each);
    const first = group[0] ?? each;
    const size = each.job === null ? "" : ` (${group.length} rank${group.length > 1 ? "s" : ""})`;
    const ending = group.some(isConnected) ? "" : ` – ${STATUS_WORDS[first.status]}`;
    const given = first.arguments.join(" ");
    const shortened = given.length > LONGEST_ARGUMENTS ? `${given.slice(0, LONGEST_ARGUMENTS)}…` : given;
    entries.set(
      first.id,
      [first.name + size, startText(first.started), shortened].filter(Boolean).join(" · ") + ending,
    );
    if (each.id === programId.value) current = first.id;
  }
  const shown = program.value;
  if (shown?.capabilities.is_saved) {
    const time = savedParts.value.find((each) => each.id === shown.id)?.time;
    current = shown.id;
    entries.set(current, `${shown.name} · saved${time === undefined ? "" : ` ${startText(time)}`}`);
  }
  const textOf = (id: string) => entries.get(id) ?? "";
  return (
    <Select label="Program" value={current} options={[...entries.keys()]} textOf={textOf} onChange={pickProgram} />
  );
}

function describe(row: ProgramRow | SavedRow): string {
  const isNan =
    (program.value?.last_stop?.origin?.kind ?? "nonfinite") === "nonfinite" &&
    !("status" in row && row.status === "failed");
  const origin = row.has_origin ? (isNan ? ", NaN born here" : ", a fault began here") : "";
  return `Rank ${row.rank}: ${"status" in row ? rankText(row) : "saved"}${origin}`;
}

function lightOf(row: ProgramRow | SavedRow): string {
  if (row.has_origin) return "failed";
  return "status" in row ? (row.waits_for_ranks.length ? "waiting" : row.status) : "saved";
}

export function RankPicker() {
  const group = savedParts.value.length ? savedParts.value.filter((part) => part.can_open) : ranks.value;
  if (group.length < 2) return null;
  if (group.length > MOST_RANK_BUTTONS) {
    const texts = new Map(group.map((row) => [row.id, describe(row)]));
    const textOf = (id: string) => texts.get(id) ?? "";
    return (
      <Select
        label="Rank"
        value={programId.value ?? ""}
        options={[...texts.keys()]}
        textOf={textOf}
        onChange={pickProgram}
      />
    );
  }
  return (
    <div class="segments ranks" role="group" aria-label="Rank">
      {group.map((row) => (
        <button
          key={row.id}
          type="button"
          aria-label={describe(row)}
          title={describe(row)}
          aria-pressed={row.id === programId.value}
          onClick={() => pickProgram(row.id)}
        >
          <i class={`light ${lightOf(row)}`} />
          {group.length > 4 ? row.rank : `rank ${row.rank}`}
        </button>
      ))}
    </div>
  );
}
