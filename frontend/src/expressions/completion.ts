import { FUNCTIONS } from "../api/types";

export interface Completion {
  label: string;
  /** The whole expression once this is accepted. */
  text: string;
  caret: number;
}

const MOST = 8;
// Each part of a word costs a look at every name, so only the end of a long pasted one is read.
const LONGEST_WORD = 200;
const KEYWORDS = new Set(["and", "or", "not", "is", "True", "False", "None", "step", "nan", "inf", "pi"]);

/** The tensor's name as an expression must have it. */
export function spell(name: string): string {
  if (/^[A-Za-z_]\w*([./:@]\w+)*$/.test(name) && !KEYWORDS.has(name)) return name;
  const quote = ["`", "'", '"'].find((mark) => !name.includes(mark)) ?? "`";
  return quote + name + quote;
}

/** Ways to finish the name at the caret. Names that start with what is typed come before those that hold it. */
export function complete(text: string, caret: number, names: readonly string[]): Completion[] {
  const before = text.slice(0, caret);
  const quoted = before.split("`").length % 2 === 0;
  for (const start of quoted ? [before.lastIndexOf("`")] : wordStarts(before)) {
    const typed = before.slice(quoted ? start + 1 : start);
    // A finished name or number needs no help, and Enter must not turn it into a longer name.
    if (!quoted && (KEYWORDS.has(typed) || /^\d+\.?\d*(e-?\d*)?$/.test(typed))) return [];
    const after = text.slice(caret).replace(quoted ? /^`/ : /^\w+/, "");
    const found = matches(typed, names, !quoted).map(({ label, insert }) => {
      const head = before.slice(0, start) + insert;
      return { label, text: head + after, caret: head.length };
    });
    if (found.length) return found;
  }
  return [];
}

/** `/`, `-`, `:` and `.` may be part of a name or may end one, so each is tried, the longest reading first. */
function wordStarts(before: string): number[] {
  const skipped = Math.max(0, before.length - LONGEST_WORD);
  const word = /[\w./:@-]*$/.exec(before.slice(skipped)) as RegExpExecArray;
  return [...word[0].matchAll(/\w+/g)].map((part) => skipped + word.index + part.index);
}

function matches(typed: string, names: readonly string[], withFunctions: boolean) {
  const wanted = typed.toLowerCase();
  const tensor = (name: string) => ({ label: name, insert: spell(name) });
  const starting = names.filter((name) => name.toLowerCase().startsWith(wanted));
  const holding = names.filter((name) => name.toLowerCase().indexOf(wanted) > 0);
  const functions = withFunctions ? FUNCTIONS.filter((name) => name.startsWith(typed)) : [];
  return [
    ...starting.slice(0, MOST).map(tensor),
    ...functions.map((name) => ({ label: `${name}()`, insert: `${name}(` })),
    ...holding.slice(0, MOST).map(tensor),
  ].slice(0, MOST);
}
