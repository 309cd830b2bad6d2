"""These questions about a tensor are answered wherever its value is, so that only the answer travels."""

import math
from typing import Literal, TypeAlias

import numpy as np
from msgspec import Struct

from . import limits, slicing
from .dtypes import Array, computable, is_text, name_of, real
from .packing import Packed, pack
from .summary import Summary, blocks, histogram, summarize

_STRING_BYTES_SHOWN = 200


class Span(Struct, frozen=True):
    """A span is the part of an axis that is on screen, and how many cells there is room for."""

    axis: int
    start: int
    stop: int
    cells: int


class Shape(Struct, frozen=True, tag="shape"):
    """This is answered with the slice's dtype and shape alone."""


class Statistics(Struct, frozen=True, tag="statistics"):
    """This is answered with `summary`, and `counts` in this many equal bins from min to max."""

    bins: int = 0


class Window(Struct, frozen=True, tag="window"):
    """This is answered with `array` as [tiles, rows, columns], and `strides`, the elements per cell on each.

    Axes without a span are fixed at `index`, which has one entry per axis. A cell that covers several
    elements shows a NaN if there is one, else the element of greatest magnitude. Tiles are never merged.
    The array's dtype is bool, an int, float32, float64, complex or string.
    """

    index: tuple[int, ...]
    tiles: Span | None = None
    rows: Span | None = None
    columns: Span | None = None


class Locate(Struct, frozen=True, tag="locate"):
    """This is answered with the `index` of the first such element, or None."""

    what: Literal["nan", "nonfinite", "min", "max"]


class Elements(Struct, frozen=True, tag="elements"):
    """This is answered with `array`: a run of the slice's elements in row-major order, exactly."""

    start: int
    stop: int


Query: TypeAlias = Shape | Statistics | Window | Locate | Elements


class Answer(Struct, frozen=True):
    """An answer has the slice's dtype and shape, and the fields that its query names."""

    dtype: str
    shape: tuple[int, ...]
    array: Packed | None = None
    strides: tuple[int, ...] = ()
    summary: Summary | None = None
    counts: tuple[int, ...] = ()
    index: tuple[int, ...] | None = None


def answer(whole: Array, slice_text: str, query: Query) -> Answer:
    array = slicing.apply(whole, slice_text)
    head = name_of(array), array.shape
    match query:
        case Statistics(bins) if not is_text(array):
            summary = summarize(array)
            return Answer(*head, summary=summary, counts=_counts(array, summary, min(bins, 1024)))
        case Window():
            cells, strides = _window(array, query)
            return Answer(*head, array=pack(cells), strides=strides)
        case Locate(what):
            return Answer(*head, index=locate(array, what))
        case Elements(start, stop):
            return Answer(*head, array=pack(array.flat[start:stop]))
    return Answer(*head)


def _counts(array: Array, summary: Summary, bins: int) -> tuple[int, ...]:
    if bins <= 0 or summary.min is None or summary.max is None:
        return ()
    total = np.sum([histogram(block, summary.min, summary.max, bins) for block in blocks(array)], axis=0)
    return tuple(total.tolist())


def locate(array: Array, what: str) -> tuple[int, ...] | None:
    """`min` and `max` are those of the finite elements."""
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


def _window(array: Array, query: Window) -> tuple[Array, tuple[int, ...]]:
    spans = (query.tiles, query.rows, query.columns)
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
    if is_text(part):
        shown = part[:, :: strides[1], :: strides[2]]
        cut = [item[:_STRING_BYTES_SHOWN] for item in shown.flat]
        return np.array(cut, dtype=object).reshape(shown.shape), strides
    return computable(part) if max(strides) == 1 or not part.size else _extremes(part, strides), strides


@np.errstate(all="ignore")
def _extremes(part: Array, strides: tuple[int, ...]) -> Array:
    """Works a band of rows at a time, so that a large tensor is read from memory once."""
    starts = np.arange(0, part.shape[2], strides[2])
    bands = []
    for row in range(0, part.shape[1], strides[1]):
        band = real(part[:, row : row + strides[1]])
        flat = band.shape[1] == 1
        high = np.maximum.reduceat(band[:, 0] if flat else band.max(axis=1), starts, axis=1)
        low = np.minimum.reduceat(band[:, 0] if flat else band.min(axis=1), starts, axis=1)
        bands.append(np.where(high.astype(np.float64) + low < 0, low, high))
    return np.stack(bands, axis=1)
