import type { Condition, ProgramRow, ProgramState, Stop } from "../api/types";
import { brief } from "../text/numbers";

export const STATUS_WORDS: Record<ProgramRow["status"], string> = {
  running: "running",
  paused: "paused",
  between_runs: "between runs",
  detached: "detached",
  ended: "ended",
  failed: "failed",
  lost: "connection lost",
  saved: "saved stop",
};

export const MEASURE_WORDS: Record<Condition["measure"], string> = {
  nonfinite: "NaN or Inf",
  nan: "NaN",
  inf: "Inf",
  min: "minimum",
  max: "maximum",
  range: "range",
  mean: "mean",
  std: "standard deviation",
};

export function hasThreshold(measure: Condition["measure"]): boolean {
  return measure !== "nonfinite" && measure !== "nan" && measure !== "inf";
}

export function armedText({ until_spike }: Pick<ProgramState, "until_spike">): string {
  return until_spike ? "spike or NaN" : "NaN";
}

/** What a running program will stop for, beyond its breakpoints. */
export function planText(shown: Pick<ProgramState, "plan" | "until_nan" | "until_spike">): string | null {
  const { plan, until_nan } = shown;
  const { condition, tensors } = plan;
  const where = tensors.length > 1 ? `${tensors.length} tensors` : (tensors[0] ?? "any tensor");
  if (plan.mode === "pause") return "pausing";
  if (plan.mode.startsWith("step_")) return "to the next line";
  if (plan.mode === "examine") return "experimenting";
  if (plan.mode === "to_step") return `until step ${plan.step}`;
  if (plan.mode === "to_tensor") return `until ${where}`;
  if (plan.mode !== "until" || !condition) return until_nan ? `until ${armedText(shown)}` : null;
  const { measure, above, threshold } = condition;
  const limit = hasThreshold(measure) ? ` ${above ? ">" : "<"} ${brief(threshold)}` : "";
  return `until ${MEASURE_WORDS[measure]}${limit} in ${where}`;
}

/** Where a program or a stop stands beyond its step: in evaluation, in a later pass, or at another count of its own. */
export function positionNotes({ batch, part, program_step }: Pick<Stop, "batch" | "part" | "program_step">): string[] {
  const within = batch !== null ? [`evaluating, batch ${batch}`] : part ? [`pass ${part}`] : [];
  return program_step === null ? within : [...within, `program step ${program_step}`];
}

/** The day is left out for a run that started today. */
export function startText(seconds: number): string {
  const started = new Date(seconds * 1000);
  const day = started.toDateString() === new Date().toDateString() ? {} : ({ month: "short", day: "numeric" } as const);
  return started.toLocaleString([], {
    ...day,
    hour: "2-digit",
    minute: "2-digit",
    second: "2-digit",
    hourCycle: "h23",
  });
}

export function rankText({ status, waits_for_ranks: paused }: Pick<ProgramRow, "status" | "waits_for_ranks">): string {
  return paused.length ? `waits for rank${paused.length > 1 ? "s" : ""} ${paused.join(", ")}` : STATUS_WORDS[status];
}
