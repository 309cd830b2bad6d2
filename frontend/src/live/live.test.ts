import fc from "fast-check";
import { expect, test } from "vitest";
import { LIVE_SECTIONS } from "../api/types";
import { tensorRow } from "../tree/sampleRows";
import { layOutCards } from "./cards";
import { bars } from "./sectionDrawing";
import { sourcesOf } from "./sources";

test("only sources with tensors are offered, and a pin of another program is left out", () => {
  const rows = [tensorRow("input", { kind: "input" }), tensorRow("add"), tensorRow("fc", { kind: "activation" })];
  expect([...sourcesOf(rows, ["gone", "add"])]).toEqual([
    ["Activations", ["input", "fc"]],
    ["Pinned", ["add"]],
  ]);
});

test("a layer that gives no tensor has no section once the others have run", () => {
  const layer = (name: string, dtype: string) => tensorRow(name, { kind: "activation", dtype });
  expect(sourcesOf([layer("unused", ""), layer("fc", "")], []).get("Activations")).toEqual(["unused", "fc"]);
  expect(sourcesOf([layer("unused", ""), layer("fc", "float32")], []).get("Activations")).toEqual(["fc"]);
});

test("the cards asked for are on screen, and never more than the server takes", () => {
  const pixels = fc.integer({ min: 100, max: 4000 });
  fc.assert(
    fc.property(fc.integer({ min: 1, max: 5000 }), pixels, pixels, fc.nat(1e5), (count, width, height, scrolled) => {
      const layout = layOutCards(count, "small", { width, height }, scrolled);
      const shown = layout.end - layout.first;
      expect(shown > 0 && shown <= LIVE_SECTIONS && layout.end <= count).toBe(true);
      expect(Math.ceil(shown / layout.across) * layout.height).toBeLessThan(height + 2 * layout.height);
    }),
  );
});

test("bars run up and down from zero, and a NaN fills its column", () => {
  const picture = bars([1, -1, Number.NaN], Uint32Array.of(1, 2, 3), { map: "signed", low: -1, high: 1 }, 3);
  expect([[...picture.slice(0, 3)], [...picture.slice(-3)]]).toEqual([
    [1, 0, 3],
    [0, 2, 3],
  ]);
});

test("a spike shows even where many bars share a pixel", () => {
  const picture = bars([0, 9, 0, 0, 0, 0], Uint32Array.of(1, 2, 1, 1, 1, 1), { map: "grey", low: 0, high: 9 }, 2);
  expect([...picture.slice(0, 2)]).toEqual([2, 0]);
});
