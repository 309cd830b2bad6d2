"""Questions about a tensor, which are answered wherever its value is, so that only the answer travels."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
from msgspec import Struct

from . import limits, slicing
from .dtypes import Array, computable, is_text, name_of, real
from .packing import Packed, pack
from .summary import BLOCK, Summary, blocks, histogram, summarize

_STRING_BYTES_SHOWN = 200
_WHOLE_BINS = 128  # Up to so many whole numbers get a bin each.


class Span(Struct, frozen=True):
    """The part of an axis that is on screen, and how many cells there is room for."""

    axis: int
    start: int
    stop: int
    cells: int


class Shape(Struct, frozen=True, tag="shape"):
    """A query for the slice's dtype and shape alone."""


class Statistics(Struct, frozen=True, tag="statistics"):
    """A query for `summary`, and `counts` in about this many equal bins between `edges`.

    Asked of a change, it is answered with the number of elements that differ, as the one count.
    """

    bins: int = 0


class Window(Struct, frozen=True, tag="window"):
    """A query for `array` as [tiles, rows, columns], and `strides`, the elements per cell on each.

    Axes without a span are fixed at `index`, which has one entry per axis. A cell that covers several
    elements shows a NaN if there is one, else the element of greatest magnitude. Tiles are never merged.
    The array's dtype is bool, an int, float32, float64, complex or string. Asked of a change, it holds the
    differences, which are 0 exactly where nothing has changed.
    """

    index: tuple[int, ...]
    tiles: Span | None = None
    rows: Span | None = None
    columns: Span | None = None


class Locate(Struct, frozen=True, tag="locate"):
    """A query for the `index` of the first such element, or None."""

    what: Literal["nan", "nonfinite", "min", "max"]


class Elements(Struct, frozen=True, tag="elements"):
    """A query for `array`: a run of the slice's elements in row-major order, exactly."""

    start: int
    stop: int


Query: TypeAlias = Shape | Statistics | Window | Locate | Elements


class Answer(Struct, frozen=True):
    """The slice's dtype and shape, and the fields that its query names."""

    dtype: str
    shape: tuple[int, ...]
    array: Packed | None = None
    strides: tuple[int, ...] = ()
    summary: Summary | None = None
    counts: tuple[int, ...] = ()
    edges: tuple[float, ...] = ()  # Where the first bin begins, and where the last one ends.
    index: tuple[int, ...] | None = None


def example_asked_about(slice_text: str, query: Query) -> int | None:
    """Return the place on the first axis that the answer depends on, if that is only one."""
    if isinstance(query, Shape):
        return 0
    if chain := slicing.parse(slice_text):
        return chain[0][0] if chain[0] and type(chain[0][0]) is int else None
    is_fixed = isinstance(query, Window) and all(span.axis for span in _spans(query) if span)
    return query.index[0] if isinstance(query, Window) and is_fixed and query.index else None


def answer(whole: Array, slice_text: str, query: Query, earlier: Array | None = None) -> Answer:
    """Answer a query about a slice. With `earlier`, the question is about the change since that value."""
    array = slicing.apply(whole, slice_text)
    head = name_of(array), array.shape
    if earlier is not None:
        if earlier.shape != whole.shape:
            raise ValueError(f"a value of shape {list(earlier.shape)} cannot be compared with {list(whole.shape)}")
        return _change(array, slicing.apply(earlier, slice_text), query)
    match query:
        case Statistics(bins) if not is_text(array):
            summary = summarize(array)
            counts, edges = _histogram(array, summary, min(bins, 1024))
            return Answer(*head, summary=summary, counts=counts, edges=edges)
        case Window():
            cells, strides = _window(array, query)
            return Answer(*head, array=pack(cells), strides=strides)
        case Locate(what):
            return Answer(*head, index=locate(array, what))
        case Elements(start, stop):
            return Answer(*head, array=pack(array.flat[start:stop]))
    return Answer(*head)


def _change(now: Array, before: Array, query: Query) -> Answer:
    head = name_of(now), now.shape
    if not isinstance(query, Window):
        pairs = ((now.flat[at : at + BLOCK], before.flat[at : at + BLOCK]) for at in range(0, now.size, BLOCK))
        return Answer(*head, counts=(sum(int(np.count_nonzero(_differences(*pair))) for pair in pairs),))
    (part, strides), (old, _) = _part(now, query), _part(before, query)
    if max(strides) == 1 or not part.size:
        return Answer(*head, array=pack(_differences(part, old)), strides=strides)
    cells = _extremes(part.shape, strides, lambda rows: _differences(part[:, rows], old[:, rows]))
    return Answer(*head, array=pack(cells), strides=strides)


@np.errstate(all="ignore")
def _differences(now: Array, before: Array) -> Array:
    """Return each element's change: none if a NaN stays one, and the least there is if the change is no number."""
    if is_text(now) or is_text(before):
        return np.asarray(now != before, np.float64)
    now, before = computable(now), computable(before)
    is_same = (now == before) | ((now != now) & (before != before))
    wide = np.complex128 if "c" in (now.dtype.kind, before.dtype.kind) else np.float64
    change = real(np.asarray(now.astype(wide) - before))
    change = np.where(np.isfinite(change) & (change != 0), change, np.finfo(np.float64).tiny)
    return np.where(is_same, 0.0, np.where(np.isfinite(now), change, real(now)))


def _histogram(array: Array, summary: Summary, bins: int) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """Return counts and edges. Each bin takes equally many whole numbers, or some bars would stand twice as tall."""
    low, high = summary.min, summary.max
    if bins <= 0 or low is None or high is None:
        return (), ()
    if max(-low, high) < 1 << 50 and all(_is_whole(block) for block in blocks(array)):
        count = int(high - low) + 1
        width = 1 if count <= _WHOLE_BINS else math.ceil(count / bins)
        bins = math.ceil(count / width)
        low, high = low - 0.5, low - 0.5 + bins * width
    total = np.sum([histogram(block, low, high, bins) for block in blocks(array)], axis=0)
    return tuple(total.tolist()), (low, high)


def _is_whole(block: Array) -> bool:
    return block.dtype.kind != "f" or bool(((np.floor(block) == block) | np.isnan(block)).all())


def locate(array: Array, what: str) -> tuple[int, ...] | None:
    """Return the index of the first such element. `min` and `max` are those of the finite elements."""
    found: int | None = None
    best, offset = None, 0
    for block in blocks(array):
        if what in ("nan", "nonfinite"):
            hits = np.isnan(block) if what == "nan" else ~np.isfinite(block)
            if hits.any():
                found = offset + int(hits.argmax())
                break
        elif (finite := block[np.isfinite(block)]).size:
            extreme = finite.min() if what == "min" else finite.max()
            if best is None or (extreme < best if what == "min" else extreme > best):
                best, found = extreme, offset + int((block == extreme).argmax())
        offset += block.size
    return None if found is None else tuple(map(int, np.unravel_index(found, array.shape)))


def _spans(query: Window) -> tuple[Span | None, ...]:
    return query.tiles, query.rows, query.columns


def _part(array: Array, query: Window) -> tuple[Array, tuple[int, ...]]:
    """Return all the elements that the window covers, as [tiles, rows, columns], and its strides."""
    spans = _spans(query)
    axes = [span.axis for span in spans if span]
    if len(query.index) != array.ndim or len(set(axes) & set(range(array.ndim))) != len(axes):
        raise ValueError(f"the window's axes do not fit the shape {list(array.shape)}")
    if any(span.cells < 1 or span.start < 0 for span in spans if span):
        raise ValueError("a window needs a start from 0 and at least one cell")
    ranges = {span.axis: slice(span.start, span.stop) for span in spans if span}
    part = slicing.take(array, tuple(ranges.get(axis, at) for axis, at in enumerate(query.index)))
    part = part.transpose([sorted(axes).index(axis) for axis in axes])
    part = part[tuple(slice(None) if span else None for span in spans)]
    part = part[: query.tiles.cells if query.tiles else 1]
    sizes = zip(part.shape, spans, strict=True)
    strides = tuple(max(1, math.ceil(size / span.cells)) if span else 1 for size, span in sizes)
    if part[:, :: strides[1], :: strides[2]].size > limits.WINDOW_CELLS:
        raise ValueError(f"a window may have at most {limits.WINDOW_CELLS:,} cells")
    return part, strides


def _window(array: Array, query: Window) -> tuple[Array, tuple[int, ...]]:
    part, strides = _part(array, query)
    if is_text(part):
        shown = part[:, :: strides[1], :: strides[2]]
        cut = [item[:_STRING_BYTES_SHOWN] + "…".encode() * (len(item) > _STRING_BYTES_SHOWN) for item in shown.flat]
        return np.array(cut, dtype=object).reshape(shown.shape), strides
    if max(strides) == 1 or not part.size:
        return computable(part), strides
    return _extremes(part.shape, strides, lambda rows: real(part[:, rows])), strides


@np.errstate(all="ignore")
def _extremes(shape: tuple[int, ...], strides: tuple[int, ...], band_of: Callable[[slice], Array]) -> Array:
    """Work a band of rows at a time, so that a large tensor is read from memory once."""
    starts = np.arange(0, shape[2], strides[2])
    bands = []
    for row in range(0, shape[1], strides[1]):
        band = band_of(slice(row, row + strides[1]))
        flat = band.shape[1] == 1
        high = np.maximum.reduceat(band[:, 0] if flat else band.max(axis=1), starts, axis=1)
        low = np.minimum.reduceat(band[:, 0] if flat else band.min(axis=1), starts, axis=1)
        bands.append(np.where(high.astype(np.float64) + low < 0, low, high))
    return np.stack(bands, axis=1)
