"""Faults whose origin is not an op of a jitted pass: `odd_faults.py CASE [ARGUMENT]`."""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax


def in_an_update_outside_jit(updater):
    w = jnp.ones(2)
    gradient_of = jax.jit(jax.grad(lambda w, x: w @ x))
    for x in np.array([[1, 1], [1, 2], [0, 1], [1, 1]], "float32"):
        gradient = gradient_of(w, x)
        w = optax.apply_updates(w, 1 / gradient) if updater == "optax" else w - gradient / abs(gradient)


def in_the_batch():
    @jax.jit
    def step(w, batch):
        return w - jax.grad(lambda w: ((batch["x"] @ w - batch["y"]) ** 2).mean())(w)  # step

    step(np.ones(2, "float32"), {"x": np.ones((3, 2)), "y": np.array([1, np.nan, 1])})


def in_the_pass_or_the_update(x):
    """Fail in the forward pass for a negative `x`, and in the update for 1. JAX logs all that it compiles."""
    jax.config.update("jax_log_compiles", True)

    @jax.jit
    def step(w, x):
        return jnp.arcsin(w + jax.grad(lambda w: w * jnp.sqrt(x))(w))

    step(1.0, float(x))


def in_the_first_batch_of_keras():
    x = np.random.default_rng(0).uniform(1, 2, (20, 3))
    x[13, 1] = np.inf
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("adam", "mse")
    try:
        model.fit(x, np.ones(20), batch_size=20, verbose=0)
    finally:
        print(model.get_weights()[0].ravel())


def while_tracing():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(x)  # raises

    gradient_of = jax.grad(lambda params, x: Net().apply(params, x).sum())
    step = jax.jit(lambda params, x: jax.tree.map(jnp.subtract, params, gradient_of(params, x)))
    params = Net().init(jax.random.key(0), np.ones((2, 3)))
    for width in (3, 3, 4):
        params = step(params, np.ones((2, width)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
