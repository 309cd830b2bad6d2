import fc from "fast-check";
import { expect, test } from "vitest";
import { groupFrames } from "./frames";
import { highlight } from "./highlight";

test("highlighting keeps every character on its line", () => {
  const code = fc.string({ unit: fc.constantFrom("def ", '"""', "'", "#", "\n", "<b>", "f'{", "}", "1", " ", "\\") });
  fc.assert(
    fc.property(code, (text) => {
      const lines = highlight(text, true).map((pieces) => pieces.map((piece) => piece.text).join(""));
      expect(lines).toEqual(text.split("\n"));
    }),
  );
});

test("a string that spans lines is a string on each", () => {
  expect(highlight('"""a\nif\n"""', true)[1]).toEqual([{ text: "if", kind: "triple-quoted-string" }]);
});

test("runs of library frames fold, innermost first", () => {
  const stack = [false, true, true, false, false].map((library, line) => ({ file: "f", line, function: "", library }));
  expect(groupFrames(stack).map((group) => group.frames.map((frame) => frame.line))).toEqual([[4], [3], [2, 1], [0]]);
});
