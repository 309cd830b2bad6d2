"""Dtypes by name, and arrays of any dtype as numbers that NumPy can compute with."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_NUMPY = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
_EXTENDED = frozenset(
    "bfloat16 int2 int4 uint2 uint4 float4_e2m1fn float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz "  # noqa: SIM905
    "float8_e5m2 float8_e5m2fnuz float8_e8m0fnu".split()
)
_BY_NAME: dict[str, np.dtype[Any]] = {**{name: np.dtype(name) for name in _NUMPY.split()}, "string": np.dtype(object)}

DTYPE_NAMES = _EXTENDED | set(_NUMPY.split())


def dtype_named(name: str) -> np.dtype[Any]:
    if name in _EXTENDED:
        import ml_dtypes  # It takes as long to load as TensorBoard does, and most programs never need it.

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return extended
    if name not in _BY_NAME:
        raise ValueError(f"unknown dtype {name!r:.40}")
    return _BY_NAME[name]


def name_of(array: Array) -> str:
    return "string" if is_text(array) else array.dtype.name


def is_text(array: Array) -> bool:
    """Return whether the array holds strings, which are kept as object arrays of `bytes`."""
    return array.dtype.kind == "O"


def computable(array: Array) -> Array:
    """Return the same numbers in a dtype with full, fast NumPy support."""
    if is_text(array):
        raise ValueError("a string tensor holds no numbers")
    if array.dtype.type.__name__ in _EXTENDED:
        return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def real(array: Array) -> Array:
    """Return real numbers to rank and plot: a complex number counts as its magnitude."""
    array = computable(array)
    if array.dtype.kind == "c":
        return np.where(np.isnan(array), np.nan, np.abs(array))
    return array.view(np.uint8) if array.dtype.kind == "b" else array


def as_array(value: object) -> Array:
    """Return what a user handed in as an array of a known dtype. ValueError says why it is not one."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError("not an array: its rows differ in length") from None
    if array.dtype.kind in "SUTO":
        items = array.ravel().tolist()
        if not all(isinstance(item, str | bytes) for item in items):
            raise ValueError(f"not an array of numbers or strings: {type(value).__name__}")
        encoded = [item.encode(errors="replace") if isinstance(item, str) else item for item in items]
        return np.array(encoded, dtype=object).reshape(array.shape)
    if array.dtype.names and len(array.dtype.names) == 1:  # How TensorFlow spells a quantized type.
        array = array[array.dtype.names[0]]
    return array.astype(dtype_named(array.dtype.name), copy=False)


def size_in_bytes(array: Array) -> int:
    per_string = 41  # A `bytes` object's header and the pointer to it.
    return sum(len(item) + per_string for item in array.flat) if is_text(array) else array.nbytes


# TensorFlow's DataType numbers. A reference type is its base type plus 100.
TENSORFLOW_TYPES = dict(
    enumerate(
        "float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32 bfloat16 qint16 "  # noqa: SIM905
        "quint16 uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2 float8_e4m3fn float8_e4m3fnuz "
        "float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2 float4_e2m1fn".split(),
        start=1,
    )
)
