import type { Grammar, TokenStream } from "prismjs";
import Prism from "prismjs/components/prism-core";
import "prismjs/components/prism-python";

export interface Piece {
  text: string;
  /** Prism's name for the kind of token, or empty. */
  kind: string;
}

// Tokenizing blocks the page, so a generated file of megabytes is shown plain.
const MOST_CHARACTERS = 500_000;

/** The pieces of each line. They are plain text: nothing here makes markup. */
export function highlight(code: string, isPython: boolean): Piece[][] {
  const lines: Piece[][] = [[]];
  const add = (stream: TokenStream, kind: string): void => {
    if (Array.isArray(stream)) for (const each of stream) add(each, kind);
    else if (typeof stream !== "string") add(stream.content, stream.type);
    else {
      for (const [at, text] of stream.split("\n").entries()) {
        if (at) lines.push([]);
        if (text) lines.at(-1)?.push({ text, kind });
      }
    }
  };
  add(isPython && code.length <= MOST_CHARACTERS ? Prism.tokenize(code, Prism.languages.python as Grammar) : code, "");
  return lines;
}
