"""A NaN in the third update, after a chosen library was the first to be imported: `first_import.py LIBRARY`.

The last update is seen only through `apply_updates`, and a layer is named only through Flax's hooks.
The job does without NNX where that cannot be imported.
"""

import importlib
import sys

try:
    first = importlib.import_module(sys.argv[1])
except ImportError:
    first = None

import equinox
import jax
import jax.numpy as jnp
import optax
from flax import linen

try:
    from flax.nnx import Module as NnxModule
except ImportError:
    NnxModule = object


class OfLinen(linen.Module):
    def __call__(self, x):
        return x * 2


class OfNnx(NnxModule):
    def __call__(self, x):
        return x * 2


gradient = jax.jit(jax.grad(lambda w: OfNnx()(OfLinen().apply({}, w + 1)).sum()))
w = jnp.ones(2)
w = optax.apply_updates(w, gradient(w))
w = equinox.apply_updates(w, gradient(w))
w = (equinox if first is equinox else optax).apply_updates(w, gradient(w) * jnp.nan)
