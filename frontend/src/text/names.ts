const SEPARATOR = /([./_@])/;
const GAP = "…";
const SHORTEST_WORD = 3;

interface Grouped {
  byLastWord: Map<string, string[]>;
  /** Each word that the names have, without its number. */
  words: string[];
}

const grouped = new WeakMap<readonly string[], Grouped>();

/**
 * The name, cut where it differs least from its `peers`, until it `fits`.
 * Words go from the left, but never the last, nor one that tells the name from a peer. After that, long words shrink.
 */
export function shorten(name: string, peers: readonly string[], fits: (text: string) => boolean): string {
  if (fits(name)) return name;
  // The words are at the even places, with a separator between each two. One that is left out is null.
  const parts: (string | null)[] = name.split(SEPARATOR);
  const rivals = (groupedBy(peers).byLastWord.get(lastWord(name)) ?? []).filter((peer) => peer !== name);
  for (let at = 0; at < parts.length - 1; at += 2) {
    const word = parts[at] as string;
    parts[at] = null;
    const runs = runsOf(parts);
    if (rivals.some((rival) => couldBe(rival, runs))) parts[at] = word;
    else if (fits(labelOf(parts))) return labelOf(parts);
  }
  const words = groupedBy(peers).words;
  for (let most = Math.max(...parts.map((part) => part?.length ?? 0)); ; most--) {
    const label = labelOf(parts.map((part) => part && clipped(part, most, words)));
    if (most <= SHORTEST_WORD || fits(label)) return label;
  }
}

function lastWord(name: string): string {
  return name.split(SEPARATOR).at(-1) as string;
}

function groupedBy(peers: readonly string[]): Grouped {
  const known = grouped.get(peers);
  if (known) return known;
  const byLastWord = new Map<string, string[]>(peers.map((peer) => [lastWord(peer), []]));
  for (const peer of peers) byLastWord.get(lastWord(peer))?.push(peer);
  const words = [...new Set(peers.flatMap((peer) => peer.split(SEPARATOR).map(lettersOf)))];
  grouped.set(peers, { byLastWord, words });
  return { byLastWord, words };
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
  // A gap is easily overlooked, so it may also stand for nothing: two runs can share a separator.
  let from = first.length - 1;
  for (const run of rest) {
    const found = name.indexOf(run, from);
    if (found < 0) return false;
    from = found + run.length - 1;
  }
  return true;
}

function labelOf(parts: readonly (string | null)[]): string {
  return parts
    .map((part) => part ?? GAP)
    .join("")
    .replace(/[./_]?…([./_]?…)*[./_]?/g, GAP);
}

function lettersOf(word: string): string {
  return word.replace(/\d+$/, "");
}

/** A word keeps its number, as in `linear1`, and as much of its start as tells it from the other words. */
function clipped(word: string, most: number, words: readonly string[]): string {
  const letters = lettersOf(word);
  for (let kept = most; kept < letters.length - 1; kept++) {
    const start = letters.slice(0, kept);
    if (!words.some((other) => other !== letters && other.startsWith(start)))
      return start + GAP + word.slice(letters.length);
  }
  return word;
}
