import { expect, test } from "vitest";
import type { ProgramRow } from "../api/types";
import { FOLLOWING_NEWEST, follow } from "./following";

function row(id: string, fields: Partial<ProgramRow> = {}): ProgramRow {
  const alone = { job: null, rank: null, waits_for_ranks: [], has_origin: false, started: 0, arguments: [] };
  return { id, name: "train.py", client: "native", status: "running", step: 0, ...alone, ...fields };
}

const picked = (shown: string, newest: string) => ({ shown, picked: true, newest, origin: null });

test("the newest program is followed", () => {
  expect(follow([row("1"), row("2")], follow([row("1")], FOLLOWING_NEWEST)).shown).toBe("2");
});

test("a picked program stays while it is connected", () => {
  expect(follow([row("1"), row("2"), row("3")], picked("1", "2")).shown).toBe("1");
});

test("a picked program that has ended stays until another connects", () => {
  const programs = [row("1", { status: "failed" }), row("2")];
  const staying = follow(programs, picked("1", "2"));
  expect([staying.shown, follow([...programs, row("3")], staying).shown]).toEqual(["1", "3"]);
});

test("a program of an earlier TensorBoard is forgotten", () => {
  expect(follow([row("1")], picked("7", "7"))).toMatchObject({ shown: "1", picked: false });
});

test("a saved stop that was picked stays beside a running program, until another connects", () => {
  const staying = follow([row("1")], picked("saved-a", "1"), "saved-a");
  expect([staying.shown, follow([row("1"), row("2")], staying, "saved-a").shown]).toEqual(["saved-a", "2"]);
});

test("a saved stop that is gone gives way to the newest program, or to the list", () => {
  expect([[row("1")], []].map((programs) => follow(programs, picked("saved-a", "1")).shown)).toEqual(["1", null]);
});

test("a job opens at its lowest rank, whichever connected last", () => {
  expect(follow([row("1", { job: "j", rank: 0 }), row("2", { job: "j", rank: 1 })], FOLLOWING_NEWEST).shown).toBe("1");
});

test("the rank with the origin is jumped to once, and can then be left", () => {
  const ranks = [row("1", { job: "j", rank: 0 }), row("2", { job: "j", rank: 1, has_origin: true })];
  const jumped = follow(ranks, picked("1", "2"));
  expect([jumped.shown, follow(ranks, { ...jumped, shown: "1" }).shown]).toEqual(["2", "1"]);
});
