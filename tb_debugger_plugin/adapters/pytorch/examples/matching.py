"""Working out, from values alone, which row of one batch has become which row of another.

This serves where no op was seen to do it: in a collate function, in NumPy or in compiled code.
A match counts only if chance could hardly have given it.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ....tensors.dtypes import Array, real

_CONVINCING_BITS = 16
_BITS_OF_A_FRACTION = 16
_MOST_COLUMNS = 4096

# For each later row, this has the place of the earlier one, or None if several fit.
Places: TypeAlias = Sequence[int | None]


class Match(NamedTuple):
    """A pairing of rows. Of two, the one with the lower `doubt` is the better."""

    doubt: int
    places: Places


def match(later: Array, earlier: Array) -> Match | None:
    """Pair the rows of two arrays, which both have them along the first axis."""
    in_order = range(len(later))
    for form in _forms(earlier, later):
        new, old = _table(later), _table(form.astype(later.dtype) if later.dtype.kind not in "biu" else form)
        if np.array_equal(new, old, equal_nan=True):
            return Match(1, in_order) if _bits(new) >= _CONVINCING_BITS else None
        places = _found_in(new, old)
        if places and _bits(new) - len(new) * math.log2(len(old)) >= _CONVINCING_BITS:
            return Match(2, places)
        if new.shape == old.shape and _keeps_order(new, old):
            return Match(3, in_order)
    return None


def is_shuffle_of(later: Array, earlier: Array) -> bool:
    """Return whether the rows are the same in another order, as the second labels of Mixup and CutMix are."""
    if later.shape != earlier.shape or np.array_equal(real(later), real(earlier), equal_nan=True):
        return False
    return _found_in(_table(later), _table(earlier)) is not None


def collated_from(batch: Sequence[Array], singles: Sequence[Sequence[Array]]) -> Places | None:
    """Find each row among `singles`, the examples as batches of one. A tensor drawn at each fetch tells nothing."""
    fitting = []
    for place, tensor in enumerate(batch):
        # The key is the shape of an example's tensor, and then its values.
        parts: dict[tuple[int, ...], dict[bytes, set[int]]] = defaultdict(lambda: defaultdict(set))
        for number, each in enumerate(singles):
            if len(each) == len(batch) and each[place].shape[:1] == (1,):
                parts[each[place].shape[1:]][_key(each[place])].add(number)
        fits = [
            {number for shape, keys in parts.items() for key in _unpadded(row, shape) for number in keys.get(key, ())}
            for row in map(np.asarray, tensor)
        ]
        if all(len(each) >= count for each, count in Counter(map(frozenset, fits)).items()):
            fitting.append(fits)
    merged = [set.intersection(*each) for each in zip(*fitting, strict=True)]
    if not (merged and all(merged)):
        return None
    bits = sum(math.log2(len(singles) / len(each)) for each in merged)
    if len(merged) == len(singles) and bits >= _CONVINCING_BITS and all(row in each for row, each in enumerate(merged)):
        return range(len(merged))
    return [min(each) if len(each) == 1 else None for each in merged]


def _forms(earlier: Array, later: Array) -> Iterator[Array]:
    """Return the ways in which a row may have been laid out anew, or cut as a language model's tokens are."""
    if not (earlier.ndim and earlier.size and later.size) or len(earlier) < len(later):
        return
    if earlier[0].size == later[0].size:
        yield earlier
        if earlier.ndim > 2:
            yield np.moveaxis(earlier, -1, 1)
    elif earlier.ndim == later.ndim > 1 and earlier.shape[1:] == (later.shape[1] + 1, *later.shape[2:]):
        yield from (earlier[:, :-1], earlier[:, 1:])


def _table(array: Array) -> Array:
    """Return some columns of each row, with one bit pattern for every NaN."""
    rows = array.reshape(len(array), -1)
    columns = np.unique(np.linspace(0, rows.shape[1] - 1, _MOST_COLUMNS).astype(int))
    numbers = real(rows[:, columns]).astype(np.float64)
    return np.where(np.isnan(numbers), np.nan, numbers)


def _bits(table: Array) -> float:
    """Estimate how unlikely it is that another batch has the same values. Equal columns count once."""
    distinct = np.unique(np.nan_to_num(table), axis=1)
    if len(table) > 1:
        distinct = distinct[:, (distinct != distinct[0]).any(0)]
    values, counts = np.unique(distinct, return_counts=True)
    fractions = int(np.count_nonzero(values != values.round()))
    return max(float(-(counts * np.log2(counts / counts.sum())).sum()), _BITS_OF_A_FRACTION * (fractions - 1))


def _found_in(new: Array, old: Array) -> Places | None:
    places = defaultdict(list)
    for place, row in enumerate(old):
        places[row.tobytes()].append(place)
    keys = [row.tobytes() for row in new]
    if any(count > len(places[key]) for key, count in Counter(keys).items()):
        return None
    return [places[key][0] if len(places[key]) == 1 else None for key in keys]


def _keeps_order(new: Array, old: Array) -> bool:
    """Return whether the values keep their order within each column, or else each row, as normalizing does."""
    for axis in (0, 1):
        order = old.argsort(axis, kind="stable")
        with np.errstate(all="ignore"):
            rises, rose = (np.diff(np.take_along_axis(each, order, axis), axis=axis) for each in (new, old))
        if ((rises < 0) & (rose > 0)).any() or ((np.abs(rises) > 0) & (rose == 0)).any():
            continue
        # Lines that are in the same order are one piece of evidence, and rows that are cannot be told apart.
        lines = np.unique(order, axis=1 - axis, return_index=True)[1]
        agreeing = np.count_nonzero(np.take((rises > 0) & (rose > 0), lines, 1 - axis))
        if agreeing >= _CONVINCING_BITS and (axis == 0 or len(lines) == len(old)):
            return True
    return False


def _key(array: Array) -> bytes:
    numbers = real(array).astype(np.float64)
    return hashlib.blake2b(np.where(np.isnan(numbers), np.nan, numbers).tobytes()).digest()


def _unpadded(row: Array, shape: tuple[int, ...]) -> Iterator[bytes]:
    """Return the key of each part of that shape that has only one value filled in before it or after it."""
    if row.shape == shape:
        yield _key(row)
    elif row.ndim == len(shape) and all(np.greater_equal(row.shape, shape)):
        for corner in (tuple(map(slice, shape)), tuple(slice(-length, None) for length in shape)):
            is_padding = np.ones(row.shape, bool)
            is_padding[corner] = False
            if len(np.unique(real(row)[is_padding])) <= 1:
                yield _key(row[corner])
