import fc from "fast-check";
import { expect, test } from "vitest";
import { axesIn, defaultAxes, type Role, roleOf, withRole } from "./axes";
import { stackSketches } from "./distributions";
import { fitRange, lengthOf, zoomRange } from "./ranges";

const rolesOf = (shape: number[], layout: Parameters<typeof defaultAxes>[1]) =>
  shape.map((_, axis) => roleOf(defaultAxes(shape, layout), axis)).join(" ");

test("a declared layout settles a shape that could be read either way", () => {
  expect(rolesOf([64, 8, 8, 8], "channels_last")).toBe("slider rows columns tiles");
  expect(rolesOf([64, 8, 8, 8], "channels_first")).toBe("slider tiles rows columns");
});

test("without a layout the square axes are taken for the picture", () => {
  expect(rolesOf([32, 26, 26, 16], "unknown")).toBe("slider rows columns tiles");
  expect(rolesOf([32, 16, 26, 26], "unknown")).toBe("slider tiles rows columns");
  expect(rolesOf([3, 3, 8, 16], "unknown")).toBe("rows columns slider tiles");
});

test("an image finds its colour channels at either end", () => {
  const channelsOf = (shape: number[]) => axesIn("Image", defaultAxes(shape, "unknown"), shape).tiles;
  expect([channelsOf([20, 30, 3]), channelsOf([3, 20, 30]), channelsOf([9, 20, 30])]).toEqual([2, 0, null]);
});

test("a feature map that is four wide is not taken for RGBA", () => {
  const channelsOf = (shape: number[], layout: "channels_first" | "unknown") =>
    axesIn("Image", defaultAxes(shape, layout), shape, layout).tiles;
  expect([channelsOf([2, 16, 8, 4], "channels_first"), channelsOf([2, 16, 4, 4], "unknown")]).toEqual([null, null]);
});

test("no axis ever has two roles", () => {
  const role = fc.constantFrom<Role>("rows", "columns", "tiles", "slider");
  fc.assert(
    fc.property(fc.array(fc.tuple(fc.nat(4), role)), (changes) => {
      let axes = defaultAxes([2, 3, 4, 5, 6], "unknown");
      for (const [axis, wanted] of changes) {
        axes = withRole(axes, axis, wanted);
        const used = [axes.rows, axes.columns, axes.tiles].filter((each) => each !== null);
        expect([roleOf(axes, axis), new Set(used).size]).toEqual([wanted, used.length]);
      }
    }),
  );
});

test("zooming stays inside the axis", () => {
  const zoom = fc.tuple(fc.constantFrom(0.5, 0.9, 1.1, 2), fc.double({ min: 0, max: 1, noNaN: true }));
  fc.assert(
    fc.property(fc.integer({ min: 1, max: 2 ** 31 }), fc.array(zoom), (size, zooms) => {
      let range = fitRange(null, size);
      for (const [factor, anchor] of zooms) range = zoomRange(range, factor, anchor, 8, size);
      expect(range.start >= 0 && range.stop <= size && lengthOf(range) >= Math.min(8, size)).toBe(true);
    }),
  );
});

test("the sketches of different ranges line up on one scale", () => {
  const counts = { size: 2, nan: 0, neg_inf: 0, negative: 0, zero: 0, positive: 2, pos_inf: 0, mean: 0, variance: 0 };
  const summaries = [
    { ...counts, min: 0, max: 2, bins: [255, 0] },
    null,
    { ...counts, min: 2, max: 4, bins: [0, 255] },
  ];
  expect([...stackSketches(summaries, 0, 4, 4)]).toEqual([0, 0, 1, 0, 0, 0, 0, 0, 0, 1, 0, 0]);
});
