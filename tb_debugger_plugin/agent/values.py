"""A tensor of any framework, behind the few operations that the debugger needs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..schema.catalog import Kind
from ..tensors.dtypes import Array, is_text, name_of, real
from ..tensors.libraries import Library
from ..tensors.summary import Summary, blocks, summarize

_LIBRARIES: dict[str, Library] = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "tensorflow": "tensorflow"}


@dataclass(frozen=True)
class Flaws:
    """Which non-finite numbers a tensor holds. It is false if there are none."""

    nan: bool = False
    pos_inf: bool = False
    neg_inf: bool = False

    def __bool__(self) -> bool:
        return self.nan or self.pos_inf or self.neg_inf

    @staticmethod
    def between(low: float, high: float) -> "Flaws":
        """Read them from a minimum and a maximum that a NaN spreads to."""
        return Flaws(math.isnan(low) or math.isnan(high), high == math.inf, low == -math.inf)


def stride(step: int, axis: int) -> tuple[slice, ...]:
    return *[slice(None)] * axis, slice(None, None, step)


class Value:
    """A tensor that is a NumPy array. An adapter's subclass does the same work on the tensor's own device."""

    is_lazy = False  # Its numbers do not exist until they are asked for, and are best computed one example at a time.
    is_tracked = False  # The framework is known to have recorded how it was computed, for a backward pass.

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    @property
    def library(self) -> Library | None:
        """The framework whose tensor it is. A copy in NumPy or on disk no longer tells."""
        return _LIBRARIES.get(type(getattr(self, "raw", None)).__module__.partition(".")[0])

    @property
    def dtype(self) -> str:
        return name_of(self.raw)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.raw.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """How the program's tensor lies in memory, in elements. It is empty where a framework has no say in that."""
        return ()

    @property
    def nbytes(self) -> int:
        return int(self.raw.nbytes)

    @property
    def held_bytes(self) -> int:
        """The memory that keeping it takes."""
        return self.nbytes

    def numpy(self) -> Array:
        """Return it as an array, which may share memory with the tensor."""
        return np.asarray(self.raw)

    def numbers(self) -> Any:
        """Return it as real numbers with NumPy's operators and reductions."""
        return real(self.numpy())

    def pieces(self) -> Iterator[Any]:
        """Return those numbers a few at a time, for work whose temporaries must stay small."""
        return blocks(self.numpy())

    def share_of_silent_units(self, axis: int) -> float:
        """Return the share of a ReLU's units that are always zero. With nothing negative, only those add up to zero."""
        totals = self.numbers().sum(tuple(each for each in range(len(self.shape)) if each != axis))
        return float((totals == 0).sum()) / self.shape[axis]

    def share_outside(self, low: float, high: float) -> float:
        return float(sum(((each < low) | (each > high)).sum() for each in self.pieces())) / math.prod(self.shape)

    @property
    def is_on_device(self) -> bool:
        return False

    @property
    def is_from_device(self) -> bool:
        """Whether it is on an accelerator, or was until it was written out."""
        return self.is_on_device

    def snapshot(self) -> "Value":
        """Return a value that no later in-place op changes."""
        return Value(self.raw.copy())

    def set_aside(self, keep: "Callable[[Value], Value]") -> "Value":
        """Return a snapshot, with `keep` making that of each dense array that it consists of."""
        return keep(self)

    def borrow(self) -> "Value | None":
        """Return the value without a copy, if `is_intact` can tell when an in-place op has changed it."""
        return None

    def is_intact(self) -> bool:
        return True

    def equals(self, other: "Value") -> bool:
        return bool(np.array_equal(self.numpy(), other.numpy()))

    def on_host(self) -> "Value":
        """Return a snapshot that takes no memory on a device."""
        return Value(self.numpy().copy())

    def element(self, index: int) -> "Value":
        return type(self)(self.raw[index])

    def take(self, index: int, axis: int) -> "Value":
        """Return `element` along any axis."""
        return Value(self.numpy().take(index, axis)) if axis else self.element(index)

    def every(self, step: int, axis: int) -> "Value":
        """Return every `step`th element along the axis."""
        return Value(self.numpy()[stride(step, axis)])

    def flaws(self) -> Flaws:
        array = self.numpy()
        if array.dtype.kind in "biuO" or not array.size:
            return Flaws()
        parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
        # NumPy takes the ends of its own floats without a copy. Others are widened, so a block at a time.
        runs = (run for part in parts for run in ([part] if part.dtype.char in "fd" else blocks(part)))
        ends = np.array([(run.min(), run.max()) for run in runs])
        return Flaws.between(float(ends.min()), float(ends.max()))

    def is_finite(self) -> bool:
        return not self.flaws()

    def summary(self) -> Summary | None:
        array = self.numpy()
        return None if is_text(array) else summarize(array)

    def norm(self, minus: "Value | None" = None) -> float:
        with np.errstate(all="ignore"):
            pieces = self.pieces() if minus is None else blocks(np.asarray(self.numbers() - minus.numbers()))
            return math.sqrt(sum(np.square(each, dtype=np.float64).sum() for each in pieces))


class NumpyValue(Value):
    """An array that is NumPy's in the program too, and no copy of a framework's tensor."""

    library: Library = "numpy"

    def snapshot(self) -> Value:
        return type(self)(self.raw.copy())


@dataclass
class State:
    """A tensor that lives across steps, as a weight or a buffer does, and so can be read at any stop."""

    name: str
    kind: Kind
    read: Callable[[], Value]
    write: Callable[[Array], None] | str | None = None  # A string says why it cannot be set.
    layer: str = ""
    trained: bool = False  # A weight that is not frozen, of a model that gradients are recorded for.
    known_as: str = ""  # Earlier audits have it under this other name.
    has_gradient: bool | None = None  # Whether its `.grad` is set, in a framework whose weights have one.
    began_finite: bool = False  # The adapter saw it made with no NaN, so one in it is no placeholder.
