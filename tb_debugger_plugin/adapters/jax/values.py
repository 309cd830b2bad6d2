"""Reading a JAX array as a `Value`, and turning an edited copy back into an array like it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...agent.values import Flaws, NumpyValue, Value, stride
from . import private


def is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def is_inexact(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jnp.inexact))


def device_of(array: Any) -> str:
    first = min(array.devices(), key=lambda each: each.id) if isinstance(array, jax.Array) else jax.devices()[0]
    return f"{first.platform.upper()}:{first.id}"


class HostValue(NumpyValue):
    """A view of an array in the host's memory."""

    library = "jax"


class DeviceValue(Value):
    """An array that is reduced on its accelerator."""

    is_on_device = True

    def snapshot(self) -> Value:
        """Copy it. An array never changes, but the program may donate it."""
        return DeviceValue(jnp.copy(self.raw))

    def take(self, index: int, axis: int) -> Value:
        return DeviceValue(jax.lax.dynamic_index_in_dim(self.raw, index, axis, keepdims=False))

    def every(self, step: int, axis: int) -> Value:
        return DeviceValue(self.raw[stride(step, axis)])

    def flaws(self) -> Flaws:
        return Flaws(*_flaws(self.raw).tolist()) if is_inexact(self.raw.dtype) else Flaws()

    def norm(self, minus: Value | None = None) -> float:
        return float(_distance(self.raw, 0 if minus is None else minus.raw))


@private.compiled
def _flaws(array: Any) -> Any:
    parts = jnp.stack([array.real, array.imag]) if jnp.iscomplexobj(array) else array
    return jnp.stack([test(parts).any() for test in (jnp.isnan, jnp.isposinf, jnp.isneginf)])


@private.compiled
def _distance(array: Any, other: Any) -> Any:
    return jnp.sqrt(sum_of_squares(array - other))


def sum_of_squares(array: Any) -> Any:
    """Return it in float32. On a CPU, XLA writes the squares out first, unless it is given a flat dot product."""
    real = (jnp.abs(array) if jnp.iscomplexobj(array) else array).astype(jnp.float32)
    may_be_sharded = jax.device_count() > 1 or not jax.typeof(real).sharding.mesh.empty
    if may_be_sharded or jax.default_backend() != "cpu":
        return jnp.square(real).sum()
    flat = jax.lax.optimization_barrier(real.ravel())  # Or XLA would share the squares with Adam's.
    return jnp.dot(flat, flat, precision="highest")


def value_of_array(array: Any) -> Value:
    """Return the value of anything that a jitted function takes, in the dtype that JAX computes with."""
    if isinstance(array, private.Tracer) and (array := private.concrete_value(array)) is None:
        raise ValueError("being traced, and has no numbers yet")
    if not isinstance(array, jax.Array):
        return Value(np.asarray(array, jax.typeof(array).dtype))
    if array.is_deleted():
        raise ValueError("donated to a jitted function, and gone")
    with private.eval_context():
        array = jax.random.key_data(array) if is_key(array.dtype) else array
    return HostValue(np.asarray(array)) if device_of(array).startswith("CPU") else DeviceValue(array)


def flaws_of(array: Any) -> Flaws:
    return value_of_array(array).flaws() if is_inexact(jax.typeof(array).dtype) else Flaws()


def array_like(example: Any, numbers: Any) -> Any:
    """Return the numbers with the example's type and placement, so that a function given them is not compiled anew."""
    kind = jax.typeof(example)
    if is_key(kind.dtype):
        is_wrapped = is_key(numbers.dtype)
        array = numbers if is_wrapped else jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(example))
    else:
        array = jnp.asarray(np.array(numbers) if isinstance(numbers, np.ndarray) else numbers, kind.dtype)
    return jax.device_put(array, example.sharding) if isinstance(example, jax.Array) and example.committed else array


def bytes_of(kind: Any) -> int:
    """Return the size of an array or of an abstract value."""
    return int(kind.size * kind.dtype.itemsize)
