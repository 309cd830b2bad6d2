"""A tensor's statistics."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from .dtypes import Array, real

BINS = 24
SKETCHED = 2048
BLOCK = 1 << 18  # Elements worked on at a time.


class Summary(Struct, frozen=True, gc=False):
    """Counts of all elements, with the min, max, mean and variance of the finite ones, or None without any."""

    size: int
    nan: int = 0
    neg_inf: int = 0
    negative: int = 0
    zero: int = 0
    positive: int = 0
    pos_inf: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    variance: float | None = None
    # A sketch of the distribution from min to max, from a sample; the tallest bin is 255.
    bins: tuple[int, ...] = ()

    @property
    def inf(self) -> int:
        return self.neg_inf + self.pos_inf

    @property
    def std(self) -> float | None:
        return None if self.variance is None else math.sqrt(self.variance)

    @property
    def rms(self) -> float | None:
        return None if self.mean is None else math.hypot(self.mean, self.std or 0)


class Part(NamedTuple):
    """The statistics of some of a tensor's elements. The last four are of the finite ones."""

    nan: int = 0
    neg_inf: int = 0
    pos_inf: int = 0
    negative: int = 0
    positive: int = 0
    finite: int = 0
    low: float = 0.0
    high: float = 0.0
    mean: float = 0.0
    squares: float = 0.0  # The sum of the squared distances from the mean.


def blocks(array: Array) -> Iterator[Array]:
    """Yield the elements as real numbers in row-major runs, so that no temporary is as large as the array."""
    flat = array.reshape(-1) if array.flags.c_contiguous or array.size <= BLOCK else array.flat
    for start in range(0, array.size, BLOCK):
        yield real(flat[start : start + BLOCK])


@np.errstate(all="ignore")
def summarize(array: Array, sketched: bool = True) -> Summary:
    sample = real(array.flat[:: sketch_stride(array.size)]) if sketched and array.size else None
    return combined(array.size, map(_measure, blocks(array)), sample)


def _measure(block: Array) -> Part:
    nan = neg_inf = pos_inf = 0
    if not (finite := np.isfinite(block)).all():
        nan, neg_inf, pos_inf = (int(np.count_nonzero(test(block))) for test in (np.isnan, np.isneginf, np.isposinf))
        block = block[finite]
        if not block.size:
            return Part(nan, neg_inf, pos_inf)
    negative, positive = int(np.count_nonzero(block < 0)), int(np.count_nonzero(block > 0))
    wide = block.astype(np.float64)
    mean = float(wide.sum()) / wide.size
    if not math.isfinite(mean):
        mean = float((wide / wide.size).sum())
    wide -= mean
    low, high, squares = float(block.min()), float(block.max()), float(np.einsum("i,i", wide, wide))
    return Part(nan, neg_inf, pos_inf, negative, positive, block.size, low, high, mean, squares)


@np.errstate(all="ignore")
def combined(size: int, parts: Iterable[Part], sample: Array | None) -> Summary:
    nan = neg_inf = pos_inf = negative = positive = count = 0
    low, high, mean, squares = math.inf, -math.inf, 0.0, 0.0
    for part in parts:
        nan, neg_inf, pos_inf = nan + part.nan, neg_inf + part.neg_inf, pos_inf + part.pos_inf
        if part.finite:
            negative, positive = negative + part.negative, positive + part.positive
            low, high = min(low, part.low), max(high, part.high)
            share, shift = part.finite / (count + part.finite), part.mean - mean
            squares += part.squares + count * share * shift * shift
            mean = mean * (1 - share) + part.mean * share
            count += part.finite
    if not count:
        return Summary(size, nan, neg_inf, pos_inf=pos_inf)
    zero, bins = count - negative - positive, () if sample is None else sketch(sample, low, high)
    return Summary(size, nan, neg_inf, negative, zero, positive, pos_inf, low, high, mean, squares / count, bins)


def sketch_stride(size: int) -> int:
    """Return the sample's stride. It shares no factor with any axis, so as not to fall on one channel."""
    return next(each for each in itertools.count(max(1, size // SKETCHED)) if math.gcd(each, size) == 1)


def sketch(sample: Array, low: float, high: float) -> tuple[int, ...]:
    counts = histogram(sample, low, high, BINS)
    return tuple(np.ceil(counts * 255 / max(counts.max(), 1)).astype(int).tolist())


def histogram(values: Array, low: float, high: float, bins: int) -> Array:
    """Count the finite values in equal bins. Halving first keeps the widest range finite."""
    halves = values[np.isfinite(values)].astype(np.float64) / 2 - low / 2
    width = high / 2 - low / 2
    places = halves / width * bins if width else halves + bins // 2
    return np.bincount(np.clip(places, 0, bins - 1).astype(np.intp), minlength=bins)


def describe(dtype: str, shape: Sequence[int], summary: Summary | None) -> str:
    head = f"{dtype} {list(shape)}"
    if summary is None:
        return head
    if not summary.size:
        return f"{head} empty"
    spread = "no finite values"
    if (low := summary.min) is not None and (high := summary.max) is not None:
        digits = next((n for n in range(4, 17) if low == high or max(-low, high) <= (high - low) * 10 ** (n - 2)), 17)
        spread = f"range [{low:.{digits}g}, {high:.{digits}g}] mean {summary.mean:.{digits}g} std {summary.std:.4g}"
    return f"{head} {spread}, {summary.nan} NaN, {summary.inf} Inf"
