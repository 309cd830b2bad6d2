"""Reading and writing TensorFlow's tensors and variables, and reading its stack traces."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from ...agent.stacks import from_first_user_frame, is_own, line_at
from ...agent.values import Flaws, Value, stride
from ...schema.catalog import Line
from ...tensors.dtypes import Array, as_array, real
from ...tensors.limits import MIB
from ...tensors.summary import BLOCK, Summary, blocks
from . import devices, private, reductions

_DENSE_BYTES = 1024 * MIB  # A sparse tensor is shown as a dense one, unless that would be larger.
_why_no_write = ContextVar("why_no_write", default="")


class _EagerValue(Value):
    """A `Value` whose elements are an eager tensor's."""

    @property
    def dtype(self) -> str:
        return str(self.raw.dtype.name)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.raw.dtype.size)


class TensorValue(_EagerValue):
    """The `Value` of an eager tensor, which stays on its device until numbers are wanted."""

    @property
    def is_on_device(self) -> bool:
        return devices.is_accelerator(self.raw.backing_device)

    @property
    def _is_reduced_on_device(self) -> bool:
        return self.is_on_device and self.raw.dtype in reductions.REDUCIBLE and self.nbytes > 0

    def numpy(self) -> Array:
        if self.raw.dtype == tf.string:
            return np.array(self.raw.numpy(), dtype=object)
        return as_array(private.host_view(self.raw))

    def snapshot(self) -> Value:
        """Return it as it is, since an eager tensor never changes, or on the host if its accelerator has no room."""
        if not self.is_on_device:
            return self
        kept = TensorValue(self.raw)
        return kept if devices.reserve(self.raw, kept) else TensorValue(devices.on_host(self.raw))

    def element(self, index: int) -> Value:
        if not self._is_reduced_on_device:
            return Value(self.numpy()[index, ...])
        with private.unobserved():
            return TensorValue(self.raw[index])

    def every(self, step: int, axis: int) -> Value:
        if not self._is_reduced_on_device:
            return super().every(step, axis)
        with private.unobserved():
            return TensorValue(self.raw[stride(step, axis)])

    def flaws(self) -> Flaws:
        if self._is_reduced_on_device:
            return reductions.flaws(self.raw)
        if self.raw.dtype in (tf.float32, tf.float64):  # NumPy takes their ends without a copy.
            return super().flaws()
        found = [Value(part).flaws() for part in self._parts()]
        return Flaws(*(any(getattr(each, kind) for each in found) for kind in ("nan", "pos_inf", "neg_inf")))

    def summary(self) -> Summary | None:
        return reductions.summary(self.raw) if self._is_reduced_on_device else super().summary()

    def norm(self, minus: Value | None = None) -> float:
        if self._is_reduced_on_device and (minus is None or isinstance(minus, TensorValue)):
            return reductions.norm(self.raw, minus and minus.raw)
        if minus is None:
            return math.hypot(*(Value(part).norm() for part in blocks(self.numpy())))
        pairs = zip(blocks(self.numpy()), blocks(minus.numpy()), strict=True)
        return math.hypot(*(Value(part).norm(Value(other)) for part, other in pairs))

    def equals(self, other: Value) -> bool:
        if not isinstance(other, TensorValue) or (self.shape, self.dtype) != (other.shape, other.dtype):
            return super().equals(other)
        if self._is_reduced_on_device:
            return reductions.equal(self.raw, other.raw)
        return all(map(np.array_equal, self._parts(), other._parts()))

    def _parts(self) -> Iterator[Array]:
        flat = self.numpy().reshape(-1)
        return (flat[start : start + BLOCK] for start in range(0, flat.size, BLOCK))


class VariableValue(TensorValue):
    """What a variable held when it was read."""

    def __init__(self, raw: Any, handle: Any) -> None:
        super().__init__(raw)
        self.handle = weakref.ref(handle)


class SparseValue(_EagerValue):
    """The `Value` of a sparse tensor or gradient, which is made dense on the host only if numbers are wanted."""

    def __init__(self, values: Any, indices: Any, shape: Any) -> None:
        self.raw, self._indices = values, indices
        self._shape = tuple(private.host_view(shape).tolist())

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def numpy(self) -> Array:
        values, indices = TensorValue(self.raw).numpy(), private.host_view(self._indices)
        dense = np.full(self._shape, b"" if self.raw.dtype == tf.string else 0, values.dtype)
        np.add.at(dense, tuple(indices.T) if indices.ndim == 2 else indices, values)
        return dense

    def snapshot(self) -> Value:
        return self

    def set_aside(self, keep: Callable[[Value], Value]) -> Value:
        return self

    def element(self, index: int) -> Value:
        return Value(self.numpy()[index, ...])

    def flaws(self) -> Flaws:
        return TensorValue(self.raw).flaws()

    def norm(self, minus: Value | None = None) -> float:
        """Return the norm of the rows that have values, since the table may be far too large to make dense."""
        if minus is not None:
            return super().norm(minus)
        values = real(TensorValue(self.raw).numpy())
        places, rows = np.unique(private.host_view(self._indices), return_inverse=True, axis=0)
        totals = np.zeros((len(places), *values.shape[1:]), values.dtype)
        np.add.at(totals, rows.reshape(-1), values)
        return Value(totals).norm()


@dataclass(eq=False)
class FreedTensor:
    """What stands in a record for a tensor whose memory has been freed."""

    dtype: Any
    flaws: Flaws
    shape: tuple[int, ...]


def flaws_of(tensor: Any) -> Flaws:
    if isinstance(tensor, private.EagerTensor):
        return TensorValue(tensor).flaws() if tensor.dtype.is_floating or tensor.dtype.is_complex else Flaws()
    return tensor.flaws if isinstance(tensor, FreedTensor) else Flaws()


def is_bad_output(tensor: Any) -> bool:
    """Return whether it holds a NaN or +Inf. In a model's output, -Inf is a mask."""
    return (flaws := flaws_of(tensor)).nan or flaws.pos_inf


def numbers_of(tensor: Any) -> Value | None:
    """Return the value of a recorded tensor, or None if it is a handle or has been freed."""
    return TensorValue(tensor) if isinstance(tensor, private.EagerTensor) and has_numbers(tensor.dtype) else None


def has_numbers(dtype: Any) -> bool:
    return bool(dtype not in (tf.resource, tf.variant))


def value_of_tensor(tensor: Any) -> Value:
    """Return the value of any kind of tensor or variable, or raise ValueError if it has none to read."""
    if isinstance(tensor, tf.distribute.DistributedValues):  # Reading it whole could be a collective op.
        return value_of_tensor(tensor.values[0])
    if isinstance(tensor, tf.RaggedTensor):
        raise ValueError("not an array: its rows differ in length")
    if isinstance(tensor, tf.IndexedSlices):
        return value_of_parts([_eager(each) for each in parts_of(tensor)])
    if isinstance(tensor, tf.SparseTensor):
        value = SparseValue(*map(_eager, (tensor.values, tensor.indices, tensor.dense_shape)))
        indices = private.host_view(tensor.indices)
        if value.nbytes > _DENSE_BYTES:
            raise ValueError(f"sparse, and would take over {_DENSE_BYTES // MIB:,} MiB as a dense tensor")
        if not value.shape or ((indices < 0) | (indices >= value.shape)).any():
            raise ValueError("sparse, with indices that are outside its shape")
        return value
    if isinstance(tensor, private.VARIABLE_CLASSES):
        return VariableValue(_eager(tensor), tensor.handle)
    return TensorValue(_eager(tensor))


def _eager(tensor: Any) -> Any:
    if tf.is_symbolic_tensor(tensor):
        raise ValueError("a symbolic tensor, which has no value until its graph runs")
    try:
        with private.unobserved():
            eager = tf.convert_to_tensor(tensor)
    except Exception:  # Each kind of object refuses in its own way, and at length.
        eager = None
    if not isinstance(eager, private.EagerTensor):
        raise ValueError(f"a {type(tensor).__name__}, which has no value to read")
    if not has_numbers(eager.dtype):
        raise ValueError(f"a {eager.dtype.name} tensor, which holds no numbers")
    return eager


def parts_of(gradient: Any) -> list[Any]:
    """Return a dense gradient's one tensor, or a sparse one's values, indices and shape."""
    if not isinstance(gradient, tf.IndexedSlices):
        return [gradient]
    parts = [gradient.values, gradient.indices, gradient.dense_shape]
    return parts[:1] if gradient.dense_shape is None else parts


def value_of_parts(parts: list[Any]) -> Value:
    return TensorValue(*parts) if len(parts) == 1 else SparseValue(*parts)


def read_variable(handle: Any, dtype: Any) -> Any:
    with private.unobserved():
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.as_dtype(dtype))


def assign_variable(handle: Any, value: Any) -> None:
    with private.unobserved():
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def variable_of(source: object) -> Any:
    """Return the `tf.Variable` that this is, or that Keras has wrapped in it, and else None."""
    variable = source if isinstance(source, tf.Variable) else private.wrapped_variable(source)
    return variable if isinstance(variable, tf.Variable) else None


def handle_of(variable: Any) -> Any:
    return components_of(variable)[0].handle


def components_of(variable: Any) -> list[Any]:
    return list(variable.values) if isinstance(variable, tf.distribute.DistributedValues) else [variable]


@contextmanager
def refusing_writes(reason: str) -> Iterator[None]:
    """Have `overwrite` refuse, at any stop that this thread makes meanwhile."""
    token = _why_no_write.set(reason)
    try:
        yield
    finally:
        _why_no_write.reset(token)


def overwrite(variable: Any, array: Array) -> None:
    if reason := _why_no_write.get():
        raise ValueError(reason)
    with private.unobserved():
        for component in components_of(variable):
            component.assign(array)


def traced_stack() -> tuple[Line, ...]:
    """Return the stack while a function is traced, with the lines that AutoGraph has rewritten put back."""
    return lines_of(private.source_mapped_stack())


def inside_function(stack: tuple[Line, ...]) -> tuple[Line, ...]:
    """Cut a traced stack down to the frames inside the function. The outer ones are of its first call alone."""
    starts = (place for place, line in enumerate(stack) if private.calls_function(line))
    return stack[next(starts, 0) :]


def lines_of(frames: Any) -> tuple[Line, ...]:
    """Return the lines of one of TensorFlow's stack traces."""
    lines = [line_at(frame.filename, frame.lineno, frame.name) for frame in frames or () if not is_own(frame.filename)]
    return from_first_user_frame(lines)
