const SEPARATOR = /([./_@])/;
const GAP = "…";
const SHORTEST_WORD = 3;

const byLastWord = new WeakMap<readonly string[], Map<string, string[]>>();

/**
 * The name, cut where it differs least from its `peers`, until it `fits`.
 * Words go from the left, but never the last, nor one that tells the name from a peer. After that, long words shrink.
 */
export function shorten(name: string, peers: readonly string[], fits: (text: string) => boolean): string {
  if (fits(name)) return name;
  // The words are at the even places, with a separator between each two. One that is left out is null.
  const parts: (string | null)[] = name.split(SEPARATOR);
  const rivals = (endingIn(peers).get(lastWord(name)) ?? []).filter((peer) => peer !== name);
  for (let at = 0; at < parts.length - 1; at += 2) {
    const word = parts[at] as string;
    parts[at] = null;
    const runs = runsOf(parts);
    if (rivals.some((rival) => couldBe(rival, runs))) parts[at] = word;
    else if (fits(labelOf(parts))) return labelOf(parts);
  }
  for (let most = Math.max(...parts.map((part) => part?.length ?? 0)); ; most--) {
    const label = labelOf(parts.map((part) => part && clipped(part, most)));
    if (most <= SHORTEST_WORD || fits(label)) return label;
  }
}

function lastWord(name: string): string {
  return name.split(SEPARATOR).at(-1) as string;
}

function endingIn(peers: readonly string[]): Map<string, string[]> {
  const known = byLastWord.get(peers);
  if (known) return known;
  const groups = new Map<string, string[]>(peers.map((peer) => [lastWord(peer), []]));
  for (const peer of peers) groups.get(lastWord(peer))?.push(peer);
  byLastWord.set(peers, groups);
  return groups;
}

/** The text between the gaps, with the separators that border on them. */
function runsOf(parts: readonly (string | null)[]): string[] {
  const kept = parts.filter((_, at) => at % 2 === 0 || parts[at - 1] !== null || parts[at + 1] !== null);
  return kept
    .map((part) => part ?? "\0")
    .join("")
    .split(/\0+/);
}

/** Whether a reader could take the cut name for this one. */
function couldBe(name: string, runs: readonly string[]): boolean {
  const [first = "", ...rest] = runs;
  if (!name.startsWith(first) || !name.endsWith(rest.at(-1) ?? "")) return false;
  let from = first.length;
  for (const run of rest) {
    const found = name.indexOf(run, from);
    if (found < 0) return false;
    from = found + run.length;
  }
  return true;
}

function labelOf(parts: readonly (string | null)[]): string {
  return parts
    .map((part) => part ?? GAP)
    .join("")
    .replace(/[./_]?…([./_]?…)*[./_]?/g, GAP);
}

/** A word keeps its number, as in `linear1`. */
function clipped(word: string, most: number): string {
  const [, letters = "", digits = ""] = /^(.*?)(\d*)$/s.exec(word) ?? [];
  return letters.length > most + 1 ? letters.slice(0, most) + GAP + digits : word;
}
