import type { ProgramRow } from "../api/types";

/** Which program the tab shows, and why. */
export interface Following {
  shown: string | null;
  picked: boolean;
  newest: string | null;
  /** The origin that the tab has jumped to, so that it jumps once and the user can then look at other ranks. */
  origin: string | null;
}

export const FOLLOWING_NEWEST: Following = { shown: null, picked: false, newest: null, origin: null };

export function isConnected({ status }: Pick<ProgramRow, "status">): boolean {
  return status === "running" || status === "paused" || status === "between_runs";
}

/** The program's job in order of rank, or the program alone. A rank that has reconnected counts once. */
export function groupOf(programs: readonly ProgramRow[], member: ProgramRow): ProgramRow[] {
  if (member.job === null) return [member];
  const byRank = new Map(programs.filter((each) => each.job === member.job).map((each) => [each.rank, each]));
  return [...byRank.values()].sort((one, other) => (one.rank ?? 0) - (other.rank ?? 0));
}

/**
 * A picked program that has ended stays on screen, with its traceback, until another one connects. So does a saved
 * stop: `saved` is its id, if that is what the server has just described.
 */
export function follow(programs: readonly ProgramRow[], before: Following, saved: string | null = null): Following {
  const newest = programs.at(-1);
  if (saved && (!newest || newest.id === before.newest)) return { ...before, shown: saved, newest: newest?.id ?? null };
  if (!newest) return FOLLOWING_NEWEST;
  const current = programs.find((each) => each.id === before.shown);
  const picked = before.picked && !!current && (isConnected(current) || newest.id === before.newest);
  const group = groupOf(programs, picked ? current : newest);
  const born = group.find((each) => each.has_origin);
  const origin = born ? `${born.id}:${born.step}` : null;
  let shown = picked ? current : (group[0] ?? newest);
  if (born && (origin !== before.origin || !picked)) shown = born;
  return { shown: shown.id, picked, newest: newest.id, origin };
}
