import { expect, test } from "vitest";
import { complete, spell } from "./completion";

const NAMES = ["fc", "fc.weight", "fc.weight.grad", "0.weight", "model/dense/kernel", "my layer"];
const offers = (text: string, caret = text.length) => complete(text, caret, NAMES).map((offer) => offer.text);

test("names that could be read as something else go in quotes", () => {
  const names = ["fc@2.grad", "a/b:1", "0", "0.weight", "my layer", "a-b", "step", "a`b"];
  expect(names.map(spell)).toEqual([
    "fc@2.grad",
    "a/b:1",
    "`0`",
    "`0.weight`",
    "`my layer`",
    "`a-b`",
    "`step`",
    "'a`b'",
  ]);
});

test("a name is completed in the middle of an expression", () => {
  expect(offers("abs(fc.we).max()", 9)).toEqual(["abs(fc.weight).max()", "abs(fc.weight.grad).max()"]);
});

test("a slash or a minus can be an operator or part of the name", () => {
  expect([offers("dense/k"), offers("fc-fc.weight.g")]).toEqual([["model/dense/kernel"], ["fc-fc.weight.grad"]]);
});

test("a method is completed after a name", () => {
  expect(offers("fc.weight.st")).toEqual(["fc.weight.std("]);
});

test("an open backtick is closed", () => {
  expect(offers("1 + `my l")).toEqual(["1 + `my layer`"]);
});

test("numbers and keywords are left alone", () => {
  expect([offers("fc > 0"), offers("fc > 1e-7"), offers("step")]).toEqual([[], [], []]);
});

test("a name is completed at the end of a huge pasted text", () => {
  const text = `${"a.".repeat(200_000)} + enc`;
  expect(complete(text, text.length, ["encoder"]).map((each) => each.text)).toEqual([`${text}oder`]);
});
