import { decode } from "@msgpack/msgpack";
import type { Refusal, Routes } from "./types";

type Parameters = Record<string, string | number | undefined>;
type Reading = { [R in keyof Routes]: Routes[R]["body"] extends null ? R : never }[keyof Routes];
type Writing = Exclude<keyof Routes, Reading>;

/** The server answered, and said no. */
export class Refused extends Error {
  constructor(
    readonly status: number,
    reason: string,
    readonly needsToken = false,
  ) {
    super(reason);
  }
}

/** Beside the bundle's own address, so that any path prefix or proxy is kept. */
export function urlOf(route: string, parameters: Parameters = {}): string {
  const url = new URL(`tab/${route}`, import.meta.url);
  for (const [name, value] of Object.entries(parameters)) {
    if (value !== undefined) url.searchParams.set(name, String(value));
  }
  return url.href;
}

export function get<R extends Reading>(route: R, parameters: Parameters = {}, seconds = 60) {
  return send<Routes[R]["reply"]>(urlOf(route, parameters), { signal: AbortSignal.timeout(seconds * 1000) });
}

export function post<R extends Writing>(route: R, body: Routes[R]["body"], program?: string) {
  return send<Routes[R]["reply"]>(urlOf(route, { program }), { method: "POST", body: JSON.stringify(body) });
}

/** Trades the token for a cookie, and says whether the routes now answer. */
export async function logIn(token: string): Promise<boolean> {
  try {
    await fetch(urlOf("../login", { token }), { cache: "no-store", redirect: "manual" });
    await get("changes");
    return true;
  } catch {
    return false;
  }
}

export function reasonOf(error: unknown): string {
  return error instanceof Refused ? error.message : "TensorBoard did not answer.";
}

async function send<Reply>(url: string, options: RequestInit): Promise<Reply> {
  const response = await fetch(url, { cache: "no-store", ...options });
  if (!response.ok) {
    const refusal: Refusal | null = await response.json().catch(() => null);
    const reason = refusal?.error ?? `TensorBoard answered with status ${response.status}.`;
    throw new Refused(response.status, reason, refusal?.needs_token);
  }
  const binary = response.headers.get("Content-Type")?.includes("msgpack");
  return binary ? (decode(await response.arrayBuffer()) as Reply) : response.json();
}
