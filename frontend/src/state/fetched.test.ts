import { expect, test } from "vitest";
import { Refused } from "../api/client";
import { Fetcher, type Wanted } from "./fetched";

function server() {
  const asked = new Map<string, { resolve: (value: string) => void; reject: (error: Error) => void }>();
  const wanted = (subject: string, version: number): Wanted<string> => ({
    subject,
    version,
    load: () => new Promise((resolve, reject) => asked.set(subject + version, { resolve, reject })),
  });
  const answer = async (key: string) => asked.get(key)?.resolve(key);
  return { asked, wanted, answer, fetcher: new Fetcher<string>() };
}

test("a version that is overtaken while it waits is never asked for", async () => {
  const { asked, wanted, answer, fetcher } = server();
  for (const version of [1, 2, 3]) fetcher.want(wanted("a", version));
  await answer("a1");
  expect([...asked.keys()]).toEqual(["a1", "a3"]);
  expect(fetcher.outcome(wanted("a", 3))).toEqual({ value: "a1", error: null, busy: true });
});

test("a late reply about another subject is not shown", async () => {
  const { wanted, answer, fetcher } = server();
  fetcher.want(wanted("a", 1));
  fetcher.want(wanted("b", 1));
  await answer("b1");
  await answer("a1");
  expect(fetcher.outcome(wanted("b", 1))).toEqual({ value: "b1", error: null, busy: false });
});

test("a refusal gives its reason beside the last good value", async () => {
  const { asked, wanted, answer, fetcher } = server();
  fetcher.want(wanted("a", 1));
  await answer("a1");
  fetcher.want(wanted("a", 2));
  await asked.get("a2")?.reject(new Refused(400, "too many indices"));
  expect(fetcher.outcome(wanted("a", 2))).toEqual({ value: "a1", error: "too many indices", busy: false });
});
