import { brief, exact } from "../text/numbers";
import type { Packed } from "./types";

/** The elements of a packed array, in row-major order. */
export interface Cells {
  shape: number[];
  /** What to colour and plot. A complex number counts as its magnitude, a string as 0. */
  numbers: ArrayLike<number>;
  /** Whether `numbers` are the elements themselves, with nothing lost. */
  lossless: boolean;
  brief(at: number): string;
  exact(at: number): string;
}

const ARRAYS = {
  bool: Uint8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  float32: Float32Array,
  float64: Float64Array,
  complex64: Float32Array,
  complex128: Float64Array,
};

export function unpack({ dtype, shape, data, strings }: Packed): Cells {
  if (dtype === "string") {
    const decoder = new TextDecoder();
    const text = (at: number) => decoder.decode(strings[at]);
    return { shape, numbers: new Uint8Array(strings.length), lossless: false, brief: text, exact: text };
  }
  // A copy, because the bytes sit at any offset of the reply and typed arrays must be aligned.
  const { buffer } = new Uint8Array(data);
  if (dtype === "int64" || dtype === "uint64") {
    const wide = dtype === "int64" ? new BigInt64Array(buffer) : new BigUint64Array(buffer);
    const text = (at: number) => String(wide[at]);
    return { shape, numbers: Float64Array.from(wide, Number), lossless: false, brief: text, exact: text };
  }
  const numbers = new ARRAYS[dtype as keyof typeof ARRAYS](buffer);
  const single = numbers instanceof Float32Array;
  if (dtype.startsWith("complex")) return complex(shape, numbers, single);
  const value = (at: number) => numbers[at] ?? Number.NaN;
  if (dtype.startsWith("float")) {
    return { shape, numbers, lossless: true, brief: (at) => brief(value(at)), exact: (at) => exact(value(at), single) };
  }
  const text = (at: number) => (dtype === "bool" ? (value(at) ? "True" : "False") : String(value(at)));
  return { shape, numbers, lossless: true, brief: text, exact: text };
}

function complex(shape: number[], parts: ArrayLike<number>, single: boolean): Cells {
  const pair = (at: number) => [parts[2 * at] ?? 0, parts[2 * at + 1] ?? 0] as const;
  const numbers = Float64Array.from({ length: parts.length / 2 }, (_, at) =>
    pair(at).some(Number.isNaN) ? Number.NaN : Math.hypot(...pair(at)),
  );
  const written = (write: (part: number) => string) => (at: number) => {
    const [real, imaginary] = pair(at).map(write);
    return `${real}${/^[-+]/.test(imaginary ?? "") ? "" : "+"}${imaginary}j`;
  };
  return {
    shape,
    numbers,
    lossless: false,
    brief: written((part) => brief(part, 3)),
    exact: written((part) => exact(part, single)),
  };
}
