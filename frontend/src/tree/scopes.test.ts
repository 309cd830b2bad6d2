import fc from "fast-check";
import { expect, test } from "vitest";
import { type Filter, matching, readFilter } from "./filter";
import { tensorRow } from "./sampleRows";
import { buildTree, countUnder, flatten, namesUnder } from "./scopes";

const treeOf = (names: string[], dotted: boolean) =>
  buildTree(
    names.map((name) => tensorRow(name)),
    dotted,
  );

test("every tensor is in the tree once, whatever its name", () => {
  const name = fc.string({ unit: fc.constantFrom("a", "b", "/", ".", ":", "@"), maxLength: 8 });
  fc.assert(
    fc.property(fc.uniqueArray(name), fc.boolean(), (names, dotted) => {
      const { root } = treeOf(names, dotted);
      expect(namesUnder(root).sort()).toEqual(names.toSorted());
      expect(root.size).toBe(names.length);
    }),
  );
});

test("a name can be both a tensor and a scope", () => {
  const layer = treeOf(["fc.weight", "fc"], true).byPath.get("fc");
  expect([layer?.tensor?.name, layer?.children.map((child) => child.label)]).toEqual(["fc", ["weight"]]);
});

test("a dot ends no scope in a stock client's names", () => {
  expect(flatten(treeOf(["a/b.c"], false).root, () => true).map((node) => node.label)).toEqual(["a", "b.c"]);
});

test("layers are listed in the order that they run, not in that of their weights", () => {
  const weights = ["b.weight", "a.weight"].map((name) => tensorRow(name, { kind: "weight" }));
  const layers = ["a", "relu", "b"].map((name) => tensorRow(name, { kind: "activation" }));
  expect(buildTree([...weights, ...layers], true).root.children.map((node) => node.path)).toEqual(["a", "relu", "b"]);
});

test("a scope counts only the breakpoints on tensors that it holds", () => {
  const tree = treeOf(["a/x", "a/y", "b/x"], false);
  const counts = countUnder(tree, ["a/x", "a/y", "a", "gone"]);
  expect([...counts].map(([node, count]) => [node.path, count]).sort()).toEqual([
    ["", 2],
    ["a", 2],
    ["a/x", 1],
    ["a/y", 1],
  ]);
});

const ROWS = [tensorRow("relu/a(1)", { op: "Add" }), tensorRow("conv", { op: "Relu" })];
const found = (text: string, asRegex: boolean) =>
  matching(ROWS, readFilter(text, asRegex) as Filter).map((row) => row.name);

test("the filter matches names and op types, or op types alone", () => {
  expect([found("RELU", false), found("op:relu", false)]).toEqual([["relu/a(1)", "conv"], ["conv"]]);
});

test("text is matched literally unless it is a regular expression", () => {
  expect([found("a(1", false), found("^c.nv$", false), found("^c.nv$", true)]).toEqual([["relu/a(1)"], [], ["conv"]]);
});

test("a broken regular expression says why", () => {
  expect(readFilter("a(", true)).toBe("Not a regular expression: Unterminated group");
});
