import fc from "fast-check";
import { expect, test } from "vitest";
import { LIVE_SECTIONS, type TensorRow } from "../api/types";
import { cellOf, fitMosaic, pooledToPixels } from "../drawing/mosaic";
import { tensorRow } from "../tree/sampleRows";
import { asOnePage, layOutCards, layOutInputs, type Placed } from "./cards";
import { placesOf } from "./historyDrawing";
import { bars } from "./sectionDrawing";
import { containersOf, inputsOf, sourcesOf, withGradients } from "./sources";

test("a peak keeps a pixel where cells are smaller than pixels", () => {
  fc.assert(
    fc.property(fc.nat(2 * 50 * 50 - 1), fc.constantFrom(0, -20, Number.NaN), (at, peak) => {
      const values = new Float32Array(2 * 50 * 50).fill(-9).fill(peak, at, at + 1);
      const colours = new Uint32Array(values.length).fill(1).fill(2, at, at + 1);
      const mosaic = fitMosaic([2, 50, 50], { x: 0, y: 0, width: 37, height: 17 });
      const [{ rows, columns }, pooled] = pooledToPixels(mosaic, colours, values, 1);
      const { tile, row, column } = cellOf(mosaic, at);
      const pixel = (tile * rows + Math.floor((row * rows) / 50)) * columns + Math.floor((column * columns) / 50);
      expect([...pooled]).toEqual(new Array(2 * 17 * 17).fill(1).fill(2, pixel, pixel + 1));
    }),
  );
});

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

test("a container that hands on a layer's output has no section, unless it is pinned", () => {
  const layer = (name: string, same_as = "") => tensorRow(name, { kind: "activation", same_as });
  const rows = [layer("block.relu"), layer("block", "block.relu"), layer("output", "block")];
  expect([...sourcesOf(rows, ["output"]).values()]).toEqual([["block.relu"], ["output"]]);
  expect([...containersOf(rows)]).toEqual([["block.relu", ["block", "output"]]]);
});

test("each model's first input comes ahead of masks", () => {
  const input = (name: string) => tensorRow(name, { kind: "input" });
  const rows = [input("ids"), input("mask"), tensorRow("fc", { kind: "activation" }), input("critic.input")];
  expect(inputsOf(rows)).toEqual(["ids", "critic.input", "mask"]);
});

test("a gradient goes beneath its activation only in a program that trains", () => {
  const rows = [tensorRow("fc", { kind: "activation" }), tensorRow("fc.grad", { kind: "gradient" })];
  const slots = (all: TensorRow[], names: string[]) => withGradients(new Map(all.map((row) => [row.name, row])), names);
  const training = [...rows, tensorRow("loss", { kind: "loss" })];
  expect(slots(rows, ["fc"])).toEqual([{ name: "fc" }]);
  expect(slots(training, ["fc"])).toEqual([{ name: "fc", beneath: "fc.grad" }]);
  expect(slots(training, ["fc", "fc.grad"])).toEqual([{ name: "fc" }, { name: "fc.grad" }]);
});

test("the cards asked for are on screen, and with the inputs never more than the server takes", () => {
  const pixels = fc.integer({ min: 100, max: 4000 });
  const counts = fc.integer({ min: 1, max: 2000 });
  fc.assert(
    fc.property(counts, pixels, pixels, fc.nat(1e5), fc.boolean(), (count, width, height, scrolled, paired) => {
      const slots = Array.from({ length: count }, (_, at) => ({ name: `${at}`, ...(paired && { beneath: `g${at}` }) }));
      const { cards, recorded, totalHeight } = layOutCards(slots, "small", { width, height }, scrolled);
      const top = Math.max(0, Math.min(scrolled, totalHeight - height));
      const reach = (card: Placed) => card.y + card.height * (paired ? 2 : 1) + 1;
      const upper = cards.filter((card) => !card.name.startsWith("g"));
      expect(upper.length > 0 && upper.every((card) => reach(card) > top && card.y < top + height)).toBe(true);
      const page = asOnePage(layOutInputs([..."abcdefgh"], "small", width), recorded);
      expect(page.length - recorded.length + cards.length).toBeLessThanOrEqual(LIVE_SECTIONS);
      expect(page.find((card) => card.name === recorded[0]?.name)?.y).toBe(page[0]?.height);
    }),
  );
});

test("a history runs by step, and evenly where evaluation repeats a step", () => {
  const shares = (steps: number[]) => {
    const places = placesOf(steps, 300) as [number, number, number];
    return (places[1] - places[0]) / (places[2] - places[0]);
  };
  expect([shares([10, 11, 14]), shares([10, 10, 14])]).toEqual([0.25, 0.5]);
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
