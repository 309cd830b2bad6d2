"""The picture of one Live section: a tensor, laid out and shrunk."""

import math
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from .dtypes import Array, real

# What the layer that made a tensor says about its axes, the batch axis aside.
Layout: TypeAlias = Literal[
    "unknown", "channels_first", "channels_last", "kernel_out_first", "kernel_out_last", "frame"
]
Style: TypeAlias = Literal["bars", "grid", "tiles", "rgb"]

_CELLS = 1 << 15
_ALL_CELLS = 1 << 20
_TILES = 64
_BARS = 1024
_SAMPLE = 1000


def arrange(array: Array, layout: Layout) -> tuple[Style, Array]:
    """Return the array as [tiles, rows, columns]. The tiles of `rgb` are its colour channels."""
    if layout == "frame":
        return _frame(array)
    if array.ndim <= 1:
        return "bars", array.reshape(1, 1, -1)
    if array.ndim == 2:
        return "grid", (array.T if layout == "channels_last" else array)[None]
    if layout == "unknown":
        layout = _guess(array.shape)
    if layout == "kernel_out_last":
        array = np.moveaxis(array, (-1, -2), (0, 1))
    elif layout == "channels_last":
        array = np.moveaxis(array, -1, 0)
    return "tiles", array.reshape(-1, *array.shape[-2:])


def _guess(shape: tuple[int, ...]) -> Layout:
    """Guess a layout. Images and kernels are mostly square, which tells their axes from the channels."""
    if shape[-1] == shape[-2] and not (len(shape) == 4 and shape[0] == shape[1] < shape[2]):
        return "channels_first"
    if len(shape) == 4 and shape[0] == shape[1] <= 11:
        return "kernel_out_last"
    return "channels_last" if shape[-3] == shape[-2] or shape[-1] <= 4 else "channels_first"


def _frame(array: Array) -> tuple[Style, Array]:
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4):
        raise ValueError(f"a frame must be grey, RGB or RGBA, not of shape {list(array.shape)}")
    return "rgb", np.moveaxis(array, -1, 0)


class Pooled(NamedTuple):
    """A picture in which each cell stands for a block of `strides` tiles, rows and columns. It is float32."""

    peaks: Array  # Each block's NaN or Inf, or else whichever of its ends lies further from the usual value.
    other_ends: Array | None  # It is None if each block is one element.
    strides: tuple[int, ...]


@np.errstate(all="ignore")
def shrink(style: Style, tiles: Array, show_all: bool) -> Pooled:
    """Pool blocks of elements until the picture is small enough to send, so that no peak is lost."""
    count, rows, columns = tiles.shape
    most = _ALL_CELLS if show_all or style == "rgb" else _BARS if style == "bars" else _CELLS
    strides = [math.ceil(count / (_TILES * 64 if show_all else _TILES)), 1, 1]
    while True:
        cells = [math.ceil(size / stride) for size, stride in zip((count, rows, columns), strides, strict=True)]
        if math.prod(cells) <= most:
            break
        longer = 1 if cells[1] > cells[2] else 2
        strides[longer] += max(1, strides[longer] // 4)
    low = high = real(tiles)
    if max(strides) == 1:
        return Pooled(_single(high), None, (1, 1, 1))
    usual = usual_value(high)
    for axis, stride in enumerate(strides):
        low, high = _pooled(np.minimum, low, axis, stride), _pooled(np.maximum, high, axis, stride)
    low, high = _single(low), _single(high)
    is_low = (usual - low.astype(np.float64)) > (high.astype(np.float64) - usual)
    return Pooled(np.where(is_low, low, high), np.where(is_low, high, low), tuple(strides))


def usual_value(values: Array) -> float:
    """Return about the median. Peaks are measured from it and not from 0, where a log-probability has its own."""
    sample = values.flat[:: (values.size // _SAMPLE) | 1].astype(np.float64)
    finite = sample[np.isfinite(sample)]
    return float(np.median(finite)) if finite.size else 0.0


def _pooled(end: np.ufunc, values: Array, axis: int, stride: int) -> Array:
    """Return one end of every run of `stride` elements. Several passes over slices beat one of `reduceat`."""
    if stride == 1:
        return values
    values = np.moveaxis(values, axis, 0)
    ends = values[::stride].copy("K")
    for start in range(1, stride):
        part = values[start::stride]
        end(ends[: len(part)], part, out=ends[: len(part)])
    return np.moveaxis(ends, 0, axis)


@np.errstate(all="ignore")
def scale_levels(picture: Array, dtype: str) -> tuple[float, float]:
    """Scale a frame's channels to 0..255 in place, and return the two values that have become black and white.

    A frame is scaled to its own range. Only bytes are levels as they stand, unless they are a mask's zeros and ones.
    """
    colours, alpha = picture[:3], picture[3:]
    low, high = finite_range(colours)
    if (dtype == "uint8" and high > 1) or (low == high and 1 < high <= 255):
        low, high = 0, 255
    elif low == high:  # A frame of one value has no range of its own.
        low, high = min(low, 0), max(high, 1)
    colours[...] = (colours.astype(np.float64) - low) / (high - low) * 255
    if dtype != "uint8" and finite_range(alpha)[1] <= 1:
        alpha *= 255
    return low, high


def finite_range(*arrays: Array) -> tuple[float, float]:
    finite = [part for part in (array[np.isfinite(array)] for array in arrays) if part.size]
    if not finite:
        return 0.0, 0.0
    return float(min(part.min() for part in finite)), float(max(part.max() for part in finite))


def _single(values: Array) -> Array:
    """Return the values as float32, without turning a large finite float64 into an Inf."""
    if values.dtype == np.float64:
        largest = np.finfo(np.float32).max
        values = np.where(np.isinf(values), values, np.clip(values, -largest, largest))
    return values.astype(np.float32, order="C")
