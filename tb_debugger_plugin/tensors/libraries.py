"""The libraries whose tensors an expression computes with, and each one's rules for the dtype of a result."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from msgspec import Struct

from .dtypes import Array, computable, is_text

Library: TypeAlias = Literal["python", "numpy", "torch", "jax", "tensorflow"]
DType: TypeAlias = np.dtype[Any]

# What may stand ahead of a function. Keras's functions compute with the tensors of its backend.
PREFIXES: dict[str, Library | None] = {
    "math": "python",
    **dict.fromkeys(("np", "np.linalg", "numpy", "numpy.linalg"), "numpy"),
    **dict.fromkeys(("torch", "torch.linalg", "torch.nn.functional", "F"), "torch"),
    **dict.fromkeys(("jnp", "jnp.linalg", "jax.numpy", "jax.numpy.linalg", "jax.nn", "jax.lax"), "jax"),
    **dict.fromkeys(("tf", "tf.math", "tf.nn", "tf.linalg"), "tensorflow"),
    **dict.fromkeys(("ops", "ops.linalg", "keras.ops", "keras.ops.linalg")),
}
METHOD = "."  # The prefix of a function that is written as a method.

_BOOL, _WHOLE, _FLOAT, _COMPLEX = range(4)
_NARROWER = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


class OperandInfo(Struct, frozen=True, omit_defaults=True):
    """What an operand is in the program, apart from its numbers."""

    library: Library | None = None  # Without one, it is a tensor of the program's framework.
    is_none: bool | None = None  # Without this, it is known not to be None only if it has a value.
    length: int | None = None  # Only a Python container has one.
    why_no_value: str = ""


@dataclass(frozen=True)
class Tensor:
    """An array that behaves as one of a library's. Python's are numbers and lists, which have no dtype to insist on."""

    array: Array
    library: Library

    def __index__(self) -> int:
        if self.array.size != 1 or self.array.dtype.kind not in "iu":
            raise TypeError("this takes an integer")
        return int(self.array.item())


@dataclass(frozen=True)
class Ranked(Tensor):
    """The pair of values and indices that `topk` gives, and PyTorch's `max` or `sort`. Used whole, it is the values."""

    indices: Array


def tensor_of(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, tuple):
        return Tensor(np.array([tensor_of(each).array for each in value], None if value else np.int64), "python")
    if value is None or isinstance(value, str):
        raise ValueError(f"{value!r} is not a tensor or a number")
    return Tensor(np.asarray(value), "python")


def _kind(dtype: DType) -> int:
    return _WHOLE if "int" in dtype.name else {"b": _BOOL, "c": _COMPLEX}.get(dtype.kind, _FLOAT)


class Call:
    """One use of a function or an operator: how it is written, and whose rules it follows."""

    def __init__(self, prefix: str, arguments: Iterable[object], spend: Callable[[int], None]) -> None:
        """`spend` is told how many elements the function will compute."""
        tensors = [each for each in arguments if isinstance(each, Tensor) and each.library != "python"]
        own = [each for each in tensors if each.library != "numpy"]
        self.prefix, self.spend = prefix, spend
        self.library: Library = PREFIXES.get(prefix) or next((each.library for each in own or tensors), "python")
        self.is_keras = prefix in PREFIXES and not PREFIXES[prefix]
        self.rules: Library = "jax" if self.is_keras else self.library  # Keras has taken JAX's for dtypes.
        self.is_tf = PREFIXES.get(prefix) == "tensorflow"  # TensorFlow's tensors have no methods but NumPy's.
        # JAX has 64 bits only if it is told to, which its tensors show.
        self._is_narrow = self.rules == "jax" and not any(each.array.dtype.name in _NARROWER for each in own)

    def dtype(self, name: str) -> DType:
        """Return the library's dtype for one of NumPy's."""
        return np.dtype(_NARROWER.get(name, name) if self._is_narrow else name)

    def promoted(self, *values: object) -> DType:
        """Return the dtype in which these meet. A number, and in PyTorch a tensor without axes, widens no tensor."""
        tiers: list[list[DType]] = [[], [], []]
        for each in map(tensor_of, values):
            is_single = self.rules == "torch" and not each.array.ndim
            is_number = each.library == "python" and not (each.array.ndim and (self.rules == "numpy" or self.is_keras))
            is_number |= is_single and each.library == "numpy"
            tiers[2 if is_number else is_single].append(self._dtype_of(each.array, is_number))
        result, *weaker = (functools.reduce(self._joined, tier) for tier in tiers if tier)
        for other in weaker:
            if _kind(other) > _kind(result):
                result = self._joined(result, np.dtype("complex64")) if _kind(result) == _FLOAT else other
        return result

    def _dtype_of(self, array: Array, is_number: bool) -> DType:
        dtype = computable(array[:0] if array.ndim else array).dtype
        if is_number and self.rules in ("torch", "tensorflow") and dtype.kind in "fc":
            return np.dtype(_NARROWER.get(dtype.name, dtype.name))
        if dtype != array.dtype and (self.rules == "jax" or array.itemsize == 2):  # Only JAX computes in 8 bits or 4.
            return array.dtype
        return self.dtype(dtype.name)

    def _joined(self, one: DType, other: DType) -> DType:
        low, high = sorted((one, other), key=_kind)
        if low == high or (self.rules != "numpy" and _kind(low) < min(_kind(high), _FLOAT)):
            return high
        if low.isbuiltin != 1 or high.isbuiltin != 1:
            low, high = (computable(np.empty(0, each)).dtype for each in (low, high))
        return self.dtype(np.promote_types(low, high).name)

    def floating(self, dtype: DType) -> DType:
        """Return the dtype of a quotient or a mean."""
        if _kind(dtype) >= _FLOAT:
            return dtype
        widest_single = {"torch": 8, "jax": 4, "tensorflow": 2}.get(self.rules, 0)
        return np.dtype("float32" if dtype.itemsize <= widest_single else "float64")

    def summing(self, dtype: DType) -> DType:
        """Return the dtype of a sum or a product."""
        if _kind(dtype) >= _FLOAT or (self.is_tf and _kind(dtype) == _WHOLE):
            return dtype
        return self.dtype("uint64" if dtype.kind == "u" and self.rules != "torch" else "int64")

    def indices(self, array: Array) -> Array:
        return np.asarray(array, self.dtype("int64"))


def numbers(value: object, dtype: DType) -> Array:
    """Return the numbers as `dtype` would have them, in one that NumPy computes with quickly."""
    tensor = tensor_of(value)
    array = tensor.array
    if is_text(array):
        raise ValueError("a string tensor holds no numbers")
    if array.dtype != dtype:
        array = computable(array)
        is_checked = dtype.kind in "iu" and array.size and (tensor.library == "python" or array.dtype.kind == "f")
        # What becomes of such a number differs between libraries, and between devices.
        if is_checked and not np.iinfo(dtype).min - 1 < array.min().item() <= array.max().item() <= np.iinfo(dtype).max:
            raise ValueError(f"a number does not fit the dtype {dtype.name}")
        array = (array.real if dtype.kind not in "bc" else array).astype(dtype)
    return computable(array)
