"""The proof for JAX: a jitted update, with the NaN inside a loop."""

from typing import Any

import jax


def loss(weight: Any, xs: Any) -> Any:
    def add(total: Any, x: Any) -> tuple[Any, None]:
        logarithm = jax.numpy.log(weight * x)  # origin
        return total + logarithm * weight, None

    return jax.lax.scan(add, 0.0, xs)[0]


step = jax.jit(lambda weight, xs: weight - 0.01 * jax.grad(loss)(weight, xs))
weight = jax.numpy.ones(())
for x in (1.0, 1.0, -1.0, 1.0):
    weight = step(weight, jax.numpy.array([1.0, x]))
assert 0.9 < float(weight) < 1
