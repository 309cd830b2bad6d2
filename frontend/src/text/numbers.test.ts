import fc from "fast-check";
import { expect, test } from "vitest";
import { brief, briefAmong, exact } from "./numbers";
import { shortDtype } from "./tensors";

test("an exact float32 reads back as the same float32", () => {
  fc.assert(
    fc.property(fc.float({ noNaN: true, noDefaultInfinity: true }), (value) => {
      expect(Math.fround(Number(exact(value, true))) === value).toBe(true);
    }),
  );
});

test("an exact float32 has no more digits than it needs", () => {
  expect(exact(Math.fround(0.1), true)).toBe("0.1");
  expect(exact(Math.fround(0.1), false)).toBe("0.10000000149011612");
});

test("a brief number is short and within a thousandth of the value", () => {
  fc.assert(
    fc.property(fc.double({ min: -1e300, max: 1e300, noNaN: true }), (value) => {
      expect(brief(value).length).toBeLessThanOrEqual(11);
      expect(Math.abs(Number(brief(value)) - value)).toBeLessThanOrEqual(Math.abs(value) / 1000);
    }),
  );
});

test("the numbers of a legend or an axis have the digits that tell them apart, and no more", () => {
  const texts = (values: number[], least?: number) => values.map(briefAmong(values, least));
  expect(texts([1.0951, 1.1049], 2)).toEqual(["1.095", "1.105"]);
  expect(texts([-0.123456, 0.123456], 2)).toEqual(["-0.12", "0.12"]);
  expect(texts([100.01, 100.02, 100.03])).toEqual(["100.01", "100.02", "100.03"]);
  expect(texts([1.1, 1.1, Number.NaN], 2)).toEqual(["1.1", "1.1", "NaN"]);
});

test("the three values that are not finite have three names", () => {
  expect([Number.NaN, 1 / 0, -1 / 0].map((value) => brief(value))).toEqual(["NaN", "+Inf", "-Inf"]);
});

test("dtypes are shortened as array libraries do it", () => {
  const dtypes = ["float32", "bfloat16", "uint8", "int64", "complex64", "bool", "string"];
  expect(dtypes.map(shortDtype)).toEqual(["f32", "bf16", "u8", "i64", "c64", "bool", "string"]);
});
