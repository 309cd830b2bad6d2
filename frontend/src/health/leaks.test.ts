import { expect, test } from "vitest";
import type { LeakMap } from "../api/types";
import { cellsOf, leakText } from "./leaks";

const FUTURE: LeakMap = {
  unit: "position",
  inputs: [0, 1, 4],
  outputs: [0, 1, 4],
  changes: [
    [0.5, 0.003],
    [0, 0.25],
  ],
  forbidden: [
    [false, true],
    [false, false],
  ],
};

test("only a forbidden cell that has changed is a leak, however little", () => {
  expect(cellsOf(FUTURE).map((cell) => cell.kind)).toEqual(["allowed", "leak", "same", "allowed"]);
  expect(leakText(FUTURE)).toContain("1 of the 1 forbidden pairs");
  expect(leakText(FUTURE)).toContain("Replacing input positions 1 to 3 changes output position 0 by 0.3%");
});

test("a pooled output is a single part", () => {
  const cells = cellsOf({ ...FUTURE, outputs: [], changes: [[0.5, 0]], forbidden: [[false, true]] });
  expect(cells.map((cell) => cell.text)).toEqual([
    "Replacing input position 0 changes the pooled output by 50%",
    "Replacing input positions 1 to 3 does not change the pooled output",
  ]);
});
