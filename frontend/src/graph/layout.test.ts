import fc from "fast-check";
import { expect, test } from "vitest";
import type { TensorRow } from "../api/types";
import { tensorRow } from "../tree/sampleRows";
import { buildTree } from "../tree/scopes";
import { zoomedAt } from "./camera";
import { type Interior, layOutScope, locate, PAGE_SIZE } from "./layout";
import { linksByScope } from "./links";

function laidOut(rows: TensorRow[], open: boolean, page = 0): Interior {
  const tree = buildTree(rows, false);
  return layOutScope(tree.root, {
    links: linksByScope(tree),
    isOpen: () => open,
    pageOf: () => page,
    cache: new Map(),
  });
}

function expectApart({ children, width, height }: Interior): void {
  for (const [at, one] of children.entries()) {
    expect(one.x >= 0 && one.y >= 0 && one.x + one.width <= width && one.y + one.height <= height).toBe(true);
    for (const other of children.slice(at + 1)) {
      const apartX = one.x + one.width <= other.x || other.x + other.width <= one.x;
      expect(apartX || one.y + one.height <= other.y || other.y + other.height <= one.y).toBe(true);
    }
    if (one.inside) expectApart(one.inside);
  }
}

test("edges between the insides of two scopes become one edge between the scopes", () => {
  const rows = [tensorRow("a/x"), tensorRow("a/y"), tensorRow("b/z", { inputs: ["a/x", "a/y", "gone"] })];
  expect(laidOut(rows, false).edges.map(({ link }) => link.map((node) => node.path))).toEqual([["a", "b"]]);
});

test("nodes never overlap or leave their scope, even in a graph with cycles", () => {
  const name = fc
    .array(fc.constantFrom("a", "b", "c", "d"), { minLength: 1, maxLength: 3 })
    .map((parts) => parts.join("/"));
  const graph = fc.uniqueArray(fc.tuple(name, fc.array(name, { maxLength: 4 })), {
    selector: ([own]) => own,
    maxLength: 25,
  });
  fc.assert(
    fc.property(graph, (ops) =>
      expectApart(
        laidOut(
          ops.map(([own, inputs]) => tensorRow(own, { inputs })),
          true,
        ),
      ),
    ),
  );
});

test("of a scope with 20,000 ops only one page is laid out", () => {
  const chain = Array.from({ length: 20_000 }, (_, at) => tensorRow(`op${at}`, { inputs: [`op${at - 1}`] }));
  const interior = laidOut(chain, true, 3);
  expect(interior.children).toHaveLength(PAGE_SIZE);
  expect([locate(interior, `op${3 * PAGE_SIZE}`) !== null, locate(interior, "op0")]).toEqual([true, null]);
});

test("zooming keeps the point under the pointer where it is", () => {
  const { x, y, zoom } = zoomedAt({ x: 10, y: 20, zoom: 1 }, 2, 110, 70);
  expect([100 * zoom + x, 50 * zoom + y]).toEqual([110, 70]);
});
