import type { Line } from "../api/types";

export interface Place {
  file: string;
  line: number;
}

export function fileName(path: string): string {
  return path.split(/[\\/]/).at(-1) || path;
}

export function placeText({ file, line }: Place): string {
  return `${fileName(file)}:${line}`;
}

/** The innermost frame in the user's own code. */
export function userLine(stack: readonly Line[]): Line | null {
  return stack.findLast((frame) => !frame.library) ?? null;
}
