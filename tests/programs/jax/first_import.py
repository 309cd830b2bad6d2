"""A NaN in the third update, after a chosen library was the first to be imported: `first_import.py LIBRARY`.

The last update is seen only through `apply_updates`, and a layer is named only through Flax's hooks.
"""

import importlib
import sys

first = importlib.import_module(sys.argv[1])

import equinox
import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx


class OfLinen(linen.Module):
    def __call__(self, x):
        return x * 2


class OfNnx(nnx.Module):
    def __call__(self, x):
        return x * 2


gradient = jax.jit(jax.grad(lambda w: OfNnx()(OfLinen().apply({}, w + 1)).sum()))
w = jnp.ones(2)
w = optax.apply_updates(w, gradient(w))
w = equinox.apply_updates(w, gradient(w))
w = (equinox if first is equinox else optax).apply_updates(w, gradient(w) * jnp.nan)
