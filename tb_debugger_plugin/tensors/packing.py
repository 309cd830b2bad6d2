"""The tensor codec, which writes an array as dtype, shape and bytes."""

import math
from typing import cast

import numpy as np
from msgspec import Struct

from . import limits
from .dtypes import Array, dtype_named, is_text, name_of


class Packed(Struct, frozen=True):
    """An array as little-endian, row-major `data`. A string tensor has `strings` instead."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes = b""
    strings: tuple[bytes, ...] = ()


def pack(array: Array) -> Packed:
    if is_text(array):
        return Packed("string", array.shape, strings=tuple(array.flat))
    return Packed(name_of(array), array.shape, array.tobytes())


def pack_in_place(array: Array) -> Packed:
    """Pack an array without copying its memory, for a message that stays in this process."""
    if is_text(array) or not array.flags.c_contiguous:
        return pack(array)
    return Packed(name_of(array), array.shape, cast(bytes, array.reshape(-1).view(np.uint8).data))


def unpack(packed: Packed) -> Array:
    """Return a read-only array over the packed bytes. Raise ValueError if they do not fit the shape."""
    dtype = dtype_named(packed.dtype)
    if len(packed.shape) > limits.RANK or not all(0 <= size < 1 << 48 for size in packed.shape):
        raise ValueError(f"not a tensor's shape: {list(packed.shape)!r:.80}")
    text = packed.dtype == "string"
    given = len(packed.strings) if text else len(packed.data) / dtype.itemsize
    if given != math.prod(packed.shape):
        raise ValueError(f"{given:g} elements do not fill the shape {list(packed.shape)}")
    flat = np.array(packed.strings, dtype=object) if text else np.frombuffer(packed.data, dtype)
    return flat.reshape(packed.shape)
