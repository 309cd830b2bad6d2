import { useLayoutEffect } from "preact/hooks";
import { type Cells, unpack } from "../api/cells";
import { post } from "../api/client";
import type { Answer, Packed, QueryRequest, SampleRow, Span, Window } from "../api/types";
import { type Outcome, useFetched } from "../state/fetched";
import type { Look } from "../state/looks";
import { shapeText } from "../text/tensors";
import type { Axes } from "./axes";
import type { Range } from "./ranges";

/** One value of one tensor, sliced and laid out: all that a figure needs to fetch its part. */
export interface Scene {
  /** Tells this tensor and slice from any other. */
  subject: string;
  name: string;
  sample: SampleRow;
  /** The value to compare with. */
  previous: SampleRow | null;
  slicing: string;
  /** The slice that statistics are of. Attention weights are computed for one example at a time. */
  measured: string;
  shape: readonly number[];
  axes: Axes;
  index: number[];
  cursor: readonly number[] | null;
  look: Look;
  change: (fields: Partial<Look>) => void;
  /** Called once the sample is on screen. */
  onShown: (sample: number) => void;
}

export interface Windowed {
  sample: number;
  window: Window;
  cells: Cells;
  /** The elements that a cell covers, along tiles, rows and columns. */
  strides: number[];
  before: Cells | null;
  /** A cell that covers several elements has the greatest of their changes. It is 0 only if none has changed. */
  change: ArrayLike<number> | null;
}

export function spanOf(axis: number | null, range: Range, cells: number): Span | null {
  return axis === null ? null : { axis, ...range, cells: Math.max(1, Math.floor(cells)) };
}

/** Writes an index as it is typed after the tensor's name, since in a slice it counts from the slice's start. */
export function indexText(slicing: string, index: readonly number[]): string {
  const isBracketed = slicing.startsWith("[") && !/^\[[^[\]]*\]\s*,/.test(slicing);
  return (slicing && !isBracketed ? `[${slicing}]` : slicing) + (slicing && !index.length ? "" : shapeText(index));
}

/** Numbers from before a request that failed are another value's or another slice's, so they leave the screen. */
function unlessRefused<T>(outcome: Outcome<T>): Outcome<T> {
  return outcome.error ? { ...outcome, value: undefined } : outcome;
}

export function useQuery(subject: string, request: QueryRequest | null) {
  return unlessRefused(useLastAnswer(subject, request));
}

/** The answer comes with the request that it answers, which is not the latest if that is under way or refused. */
export function useLastAnswer(subject: string, request: QueryRequest | null) {
  return useFetched<Answer & { request: QueryRequest }>(
    request && {
      subject,
      version: JSON.stringify(request),
      load: async () => ({ ...(await post("query", request)), request }),
    },
  );
}

/** The old window stays until the new one comes, so that stepping and panning do not flicker. */
export function useWindow(scene: Scene, spans: Pick<Window, "tiles" | "rows" | "columns"> | null): Outcome<Windowed> {
  const { sample, previous, slicing, axes, onShown } = scene;
  const onScreen = [spans?.tiles?.axis, spans?.rows?.axis, spans?.columns?.axis];
  const index = scene.index.map((position, axis) => (onScreen.includes(axis) ? 0 : position));
  const window: Window = { type: "window", index, ...spans };
  const load = async (): Promise<Windowed> => {
    const ask = ({ id }: SampleRow, earlier?: number) => post("query", { sample: id, slicing, query: window, earlier });
    const compared = previous && Promise.all([ask(previous), ask(sample, previous.id)]).catch(() => null);
    const [answer, answers] = await Promise.all([ask(sample), compared]);
    const [before = null, change] = (answers ?? []).map((each) => unpack(each.array as Packed));
    const cells = unpack(answer.array as Packed);
    return { sample: sample.id, window, cells, strides: answer.strides, before, change: change?.numbers ?? null };
  };
  const outcome = useFetched(
    spans && {
      subject: JSON.stringify([scene.subject, axes]),
      version: JSON.stringify([sample.id, previous?.id, window]),
      load,
    },
  );
  const shown = outcome.value?.sample;
  useLayoutEffect(() => {
    if (shown !== undefined) onShown(shown);
  }, [shown, onShown]);
  return unlessRefused(outcome);
}

/** Sizes in coarse steps, so that a small change of the layout does not read a huge tensor again. */
export function coarse(pixels: number): number {
  return 2 ** Math.floor(Math.log2(Math.max(1, pixels)));
}
