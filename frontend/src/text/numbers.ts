function nonfinite(value: number): string {
  return Number.isNaN(value) ? "NaN" : value > 0 ? "+Inf" : "-Inf";
}

/** A few significant digits, for cells, axes and captions. */
export function brief(value: number | null, digits = 4): string {
  if (value === null) return "–";
  if (!Number.isFinite(value)) return nonfinite(value);
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e6) return String(value);
  if (size >= 1e-3 && size < 1e5) return String(Number(value.toPrecision(digits)));
  return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

/** `brief` for the numbers of an axis, a legend or a range, with as many more digits as it takes to tell them apart. */
export function briefAmong(
  values: readonly (number | null | undefined)[],
  least = 4,
): (value: number | null) => string {
  const sorted = [...new Set(values)].filter((each): each is number => Number.isFinite(each)).sort((a, b) => a - b);
  const gap = Math.min(...sorted.slice(1).map((each, at) => each - (sorted[at] as number)));
  let digits = least;
  while (digits < 17 && sorted.some((each) => Math.abs(Number(brief(each, digits)) - each) > gap / 10)) digits++;
  return (value) => brief(value, digits);
}

/** The shortest text that reads back as the same number; as the same float32, if `single`. */
export function exact(value: number, single: boolean): string {
  if (!Number.isFinite(value)) return nonfinite(value);
  for (let digits = 1; single && digits <= 9; digits++) {
    const rounded = Number(value.toPrecision(digits));
    if (Math.fround(rounded) === value) return String(rounded);
  }
  return String(value);
}

export function count(value: number): string {
  return value.toLocaleString("en-US");
}

export function counted(value: number, noun: string): string {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

export function bytes(value: number): string {
  if (value >= 2 ** 30) return `${brief(value / 2 ** 30, 3)} GB`;
  return value >= 2 ** 20 ? `${Math.round(value / 2 ** 20)} MB` : `${Math.ceil(value / 1024)} kB`;
}

export function duration(seconds: number): string {
  if (seconds < 90) return `${Math.floor(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

export function clamp(value: number, low: number, high: number): number {
  return Math.max(low, Math.min(high, value));
}
