import { expect, test } from "vitest";
import { shorten } from "./names";

const PARTS = [
  "attention.self.query",
  "attention.self.key",
  "attention.self.value",
  "attention.output.dense",
  "intermediate.dense",
  "output.dense",
];
const BERT = Array.from({ length: 12 }, (_, at) => PARTS.map((part) => `bert.encoder.layer.${at}.${part}`))
  .flat()
  .flatMap((name) => [name, `${name}.grad`, `${name}.weight`, `${name}.weight.grad`]);

const cut = (name: string, peers: string[], most: number) => shorten(name, peers, (text) => text.length <= most);

test("a name loses only as much as it must, from the left, and keeps its layer's number", () => {
  const name = "bert.encoder.layer.11.attention.self.query";
  expect([50, 31, 12].map((most) => cut(name, BERT, most))).toEqual([
    name,
    "…layer.11.attention.self.query",
    "…11…query",
  ]);
});

test("no two of a transformer's names come to look the same", () => {
  for (const most of [8, 14, 20, 28, 40])
    expect(new Set(BERT.map((name) => cut(name, BERT, most))).size).toBe(BERT.length);
});

test("names that differ at their start keep that", () => {
  const peers = ["generator", "discriminator"].map((model) => `${model}/residual_block/batch_normalization/gamma`);
  expect(peers.map((name) => cut(name, peers, 20))).toEqual(["generator…gamma", "discriminator…gamma"]);
});

test("a long word keeps its number, and words that begin alike stay apart", () => {
  expect(cut("feedforward12", [], 8)).toBe("feedf…12");
  const peers = ["block.downsample.weight", "block.downscale.weight"];
  expect(new Set(peers.map((name) => cut(name, peers, 6))).size).toBe(2);
});
