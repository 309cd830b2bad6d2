"""This reads and writes TensorFlow's tensors and variables, and reads its stack traces."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from ...agent.stacks import from_first_user_frame, is_own, line_at
from ...agent.values import Flaws, Value
from ...schema.catalog import Line
from ...tensors.dtypes import Array, as_array
from . import private


class TensorValue(Value):
    """It is the `Value` of an eager tensor, which stays on its device until numbers are wanted."""

    @property
    def dtype(self) -> str:
        return str(self.raw.dtype.name)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.raw.dtype.size)

    @property
    def _is_on_host(self) -> bool:
        return "CPU" in self.raw.device or not self.raw.dtype.is_floating

    def numpy(self) -> Array:
        if self.raw.dtype == tf.string:
            return np.array(self.raw.numpy(), dtype=object)
        return as_array(private.host_view(self.raw))

    def snapshot(self) -> Value:
        return self  # An eager tensor never changes.

    def element(self, index: int) -> Value:
        if self._is_on_host:
            return Value(self.numpy()[index, ...])
        with private.unobserved():
            return TensorValue(self.raw[index])

    def flaws(self) -> Flaws:
        if self._is_on_host:
            return super().flaws()
        with private.unobserved():
            found = [tf.math.is_nan(self.raw), self.raw == np.inf, self.raw == -np.inf]
            return Flaws(*tf.stack([tf.reduce_any(each) for each in found]).numpy().tolist())


def has_numbers(dtype: Any) -> bool:
    return bool(dtype not in (tf.resource, tf.variant))


def value_of_tensor(tensor: Any) -> Value:
    """ValueError if it has no value to read."""
    if isinstance(tensor, tf.IndexedSlices):
        return densified(*(value_of_tensor(each).numpy() for each in parts_of(tensor)))
    if tf.is_symbolic_tensor(tensor):
        raise ValueError("a symbolic tensor, which has no value until its graph runs")
    with private.unobserved():
        if isinstance(tensor, tf.distribute.DistributedValues):  # Reading it whole could be a collective op.
            tensor = tensor.values[0]
        if isinstance(tensor, tf.SparseTensor):
            tensor = tf.sparse.to_dense(tf.sparse.reorder(tensor))
        if isinstance(tensor, tf.RaggedTensor):
            raise ValueError("not an array: its rows differ in length")
        tensor = tf.convert_to_tensor(tensor)
    if not has_numbers(tensor.dtype):
        raise ValueError(f"a {tensor.dtype.name} tensor, which holds no numbers")
    return TensorValue(tensor)


def parts_of(gradient: Any) -> list[Any]:
    """A dense gradient is one tensor; a sparse one is its values, indices and shape."""
    if not isinstance(gradient, tf.IndexedSlices):
        return [gradient]
    return (
        [gradient.values] if gradient.dense_shape is None else [gradient.values, gradient.indices, gradient.dense_shape]
    )


def densified(values: Array, indices: Array | None = None, shape: Array | None = None) -> Value:
    if indices is None or shape is None:
        return Value(values)
    dense = np.zeros(shape, values.dtype)
    np.add.at(dense, indices, values)
    return Value(dense)


def read_variable(handle: Any, dtype: int) -> Any:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.as_dtype(dtype))


def assign_variable(handle: Any, value: Any) -> None:
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def components_of(variable: Any) -> list[Any]:
    return list(variable.values) if isinstance(variable, tf.distribute.DistributedValues) else [variable]


def overwrite(variable: Any, array: Array) -> None:
    with private.unobserved():
        for component in components_of(variable):
            component.assign(array)


def traced_stack() -> tuple[Line, ...]:
    """Gives the stack while a function is traced, with the lines that AutoGraph has rewritten put back."""
    return lines_of(private.source_mapped_stack())


def inside_function(stack: tuple[Line, ...]) -> tuple[Line, ...]:
    """Cuts a traced stack down to the frames inside the function. The outer ones are of its first call alone."""
    entries = (place for place, line in enumerate(stack) if "polymorphic_function" in line.file)
    return stack[next(entries, 0) :]


def lines_of(frames: Any) -> tuple[Line, ...]:
    """From one of TensorFlow's stack traces."""
    lines = [line_at(frame.filename, frame.lineno, frame.name) for frame in frames or () if not is_own(frame.filename)]
    return from_first_user_frame(lines)
