import { expect, test } from "vitest";
import { unpack } from "./cells";

/** At an odd offset, as the bytes may lie in a reply. */
function cellsOf(dtype: string, values: ArrayBufferView) {
  const data = new Uint8Array(values.byteLength + 1).subarray(1);
  data.set(new Uint8Array(values.buffer));
  return unpack({ dtype, shape: [], data, strings: [] });
}

test("a 64-bit integer keeps every digit", () => {
  expect(cellsOf("int64", BigInt64Array.of(-(2n ** 62n) - 1n)).exact(0)).toBe("-4611686018427387905");
});

test("a complex number is written with both parts and plotted as its magnitude", () => {
  const cells = cellsOf("complex64", Float32Array.of(3, -4, 1 / 0, Number.NaN));
  expect(cells.exact(0)).toBe("3-4j");
  expect(Array.from(cells.numbers)).toEqual([5, Number.NaN]);
});

test("booleans read as Python writes them", () => {
  const cells = cellsOf("bool", Uint8Array.of(1, 0));
  expect([cells.brief(0), cells.brief(1)]).toEqual(["True", "False"]);
});

test("a string that is not UTF-8 is still shown", () => {
  const cells = unpack({ dtype: "string", shape: [1], data: new Uint8Array(), strings: [Uint8Array.of(104, 255)] });
  expect(cells.exact(0)).toBe("h\ufffd");
});
