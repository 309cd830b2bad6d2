/** What the filter looks at in a tensor. */
export interface Named {
  name: string;
  op: string;
}

export interface Filter {
  pattern: RegExp;
  onlyOp: boolean;
}

/** Gives null for no filter, and the reason for a broken one. Case is ignored. After `op:`, only the op type counts. */
export function readFilter(text: string, asRegex: boolean): Filter | string | null {
  const onlyOp = /^\s*op:/i.test(text);
  const wanted = (onlyOp ? text.slice(text.indexOf(":") + 1) : text).trim();
  if (!wanted) return null;
  try {
    return { pattern: new RegExp(asRegex ? wanted : wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i"), onlyOp };
  } catch (error) {
    return `Not a regular expression: ${(error as Error).message.split(": ").at(-1)}`;
  }
}

/** Keeps the rows that match. With a pattern that the user wrote, it can take for ever: see `search`. */
export function matching<Row extends Named>(rows: readonly Row[], { pattern, onlyOp }: Filter): Row[] {
  return rows.filter((row) => pattern.test(row.op) || (!onlyOp && pattern.test(row.name)));
}
