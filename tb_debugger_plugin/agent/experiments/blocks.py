"""Telling whether the part of a tensor that belongs to the kept positions, or the kept examples, has changed.

No adapter says which axis those lie along. An axis of their length is taken to be theirs, and so may be a part of a
longer one, since a reshape merges axes.
"""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from ...tensors.dtypes import Array, real
from ..values import Value

_MOST_ELEMENTS = 1 << 18
_FEWEST_COLUMNS = 5
_MASKED = -9e3  # What masks a score would dwarf the others. In bfloat16, -1e4 is -9984.
_SIGNS = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), 65_537)

# A block's sum under fixed random signs, and its norm. Two sums differ by about the norm of the blocks' difference.
_Print: TypeAlias = tuple[float, float]
# For each length that the probed axis may have, whether each index is kept. The first is that of the data.
Kept: TypeAlias = Mapping[int, Array]


class Change(NamedTuple):
    """How much a tensor's blocks have changed, relative to their size."""

    whole: float
    exact: float | None = None  # The block in which each axis of the probed length lies in the kept part.
    merged: float | None = None  # The least of the blocks in which a part of a longer axis does.

    @property
    def kept(self) -> float | None:
        """The change of the kept part, in the kindest reading of the axes. It is None if there is no reading."""
        return min((each for each in (self.exact, self.merged) if each is not None), default=None)


class Sketch(NamedTuple):
    """A few numbers that stand for a tensor's blocks, so that two runs can be compared op by op in little memory."""

    shape: tuple[int, ...]
    whole: _Print
    exact: _Print | None
    merged: list[_Print]

    def change_to(self, other: "Sketch") -> Change:
        if self.shape != other.shape:
            return Change(math.inf)
        exact = _distance(self.exact, other.exact) if self.exact and other.exact else None
        merged = min(map(_distance, self.merged, other.merged), default=None)
        return Change(_distance(self.whole, other.whole), exact, merged)


def thinned(value: Value, lengths: Collection[int]) -> Array:
    """Copy a tensor as floats. A large one loses most of its last axis, unless that has one of these lengths."""
    shape = value.shape
    if len(shape) > 1 and shape[-1] not in lengths:
        step = min(math.prod(shape) // _MOST_ELEMENTS, shape[-1] // _FEWEST_COLUMNS)
        while step > 1 and math.ceil(shape[-1] / step) in lengths:
            step -= 1
        value = value.every(step, len(shape) - 1) if step > 1 else value
    with np.errstate(all="ignore"):
        array = np.asarray(real(value.numpy()), np.float32)
        return np.where((array > _MASKED) & (array < np.inf), array, np.float32(0))


def sketch(array: Array, kept: Kept) -> Sketch:
    signed = array * np.resize(_SIGNS, array.shape)
    merged = []
    for (axis, size), length in itertools.product(enumerate(array.shape), kept):
        if size > length and not size % length:
            others = tuple(each for each in range(array.ndim) if each != axis)
            sums, squares = signed.sum(others, np.float64), np.square(array, dtype=np.float64).sum(others)
            for inner in (each for each in range(1, size // length + 1) if not size // length % each):
                inside = kept[length][np.arange(size) // inner % length]
                merged.append((float(sums[inside].sum()), math.sqrt(squares[inside].sum())))
    exact = _print(kept_block(signed, kept)) if kept.keys() & array.shape else None
    return Sketch(array.shape, _print(signed), exact, merged)


def kept_block(array: Array, kept: Kept) -> Array:
    for axis, size in enumerate(array.shape):
        array = array.compress(kept[size], axis) if size in kept else array
    return array


def relative_change(before: Array, after: Array) -> float:
    scale = max(_print(before)[1], _print(after)[1])
    return _print(after - before)[1] / scale if scale else 0.0


def _print(signed: Array) -> _Print:
    return float(signed.sum(dtype=np.float64)), math.sqrt(np.square(signed, dtype=np.float64).sum())


def _distance(one: _Print, other: _Print) -> float:
    scale = max(one[1], other[1])
    return max(abs(one[0] - other[0]), abs(one[1] - other[1])) / scale if scale else 0.0
