import fc from "fast-check";
import { expect, test } from "vitest";
import { ticks } from "./canvas";
import { colourAll, finiteRange, photograph, pixel, scaleFor } from "./colours";
import { cellBox, cellOf, cellUnder, fitMosaic, raster, tileBox } from "./mosaic";

const BOX = { x: 5, y: 7, width: 300, height: 200 };
const side = fc.integer({ min: 1, max: 12 });
const shapes = fc.tuple(fc.integer({ min: 1, max: 20 }), side, side);

test("NaN and the Infs have their own colours, and leave the range alone", () => {
  const values = [Number.NaN, 1 / 0, -1 / 0, 2, 4];
  const colours = colourAll(values, scaleFor(finiteRange([values]), "grey", true));
  expect([...colours]).toEqual([
    pixel(255, 0, 0),
    pixel(0, 0, 255),
    pixel(255, 165, 0),
    pixel(0, 0, 0),
    pixel(255, 255, 255),
  ]);
});

test("data of both signs has zero in the middle of the signed map", () => {
  expect(scaleFor([-1, 3], "magma", true)).toEqual({ map: "signed", low: -3, high: 3 });
  expect(scaleFor([-1, 3], "magma", false)).toEqual({ map: "magma", low: -1, high: 3 });
});

test("the widest range still reaches both ends of the map", () => {
  const ends = [-Number.MAX_VALUE, Number.MAX_VALUE] as const;
  expect([...colourAll(ends, scaleFor(ends, "grey", false))]).toEqual([pixel(0, 0, 0), pixel(255, 255, 255)]);
});

test("a photograph is grey, RGB or RGBA", () => {
  const colourOf = (levels: number[]) => photograph(levels, levels.length, 0, 255).colours[0];
  expect([[9], [1, 2, 3], [1, 2, 3, 4]].map(colourOf)).toEqual([pixel(9, 9, 9), pixel(1, 2, 3), pixel(1, 2, 3, 4)]);
});

test("tiles stay inside their box", () => {
  fc.assert(
    fc.property(shapes, (shape) => {
      const mosaic = fitMosaic(shape, BOX, { caption: 13 });
      for (let tile = 0; tile < mosaic.count; tile++) {
        const { x, y, width, height } = tileBox(mosaic, tile);
        expect(x >= BOX.x && y >= BOX.y && x + width <= BOX.x + BOX.width && y + height <= BOX.y + BOX.height).toBe(
          true,
        );
      }
    }),
  );
});

test("the cell under the pointer is the cell that is drawn there", () => {
  fc.assert(
    fc.property(shapes, fc.nat(), (shape, chance) => {
      const mosaic = fitMosaic(shape, BOX);
      const size = shape[0] * shape[1] * shape[2];
      const bitmap = new Uint32Array(320 * 220);
      raster(
        mosaic,
        Uint32Array.from({ length: size }, (_, at) => at + 1),
        bitmap,
        320,
        1,
      );
      const cell = cellOf(mosaic, chance % size);
      const box = cellBox(mosaic, cell);
      const [x, y] = [box.x + box.width / 2, box.y + box.height / 2];
      expect(cellUnder(mosaic, x, y)).toEqual(cell);
      expect(bitmap[Math.floor(y) * 320 + Math.floor(x)]).toBe((chance % size) + 1);
    }),
  );
});

test("ticks are round, and few enough to read", () => {
  expect([ticks(0, 4, 10), ticks(130, 1000, 5)]).toEqual([
    [0, 1, 2, 3],
    [200, 400, 600, 800],
  ]);
});
