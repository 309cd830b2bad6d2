"""Training in JAX with no library of layers. The arguments are a function's name and its own."""

import sys

import jax

import tb_debugger_plugin as tbdbg


def watched(activation):
    def loss(w, x):
        hidden = getattr(jax.nn, activation)(x @ w)
        tbdbg.watch("hidden", hidden)  # watch
        return hidden.sum() ** 2

    train = jax.jit(lambda w, x: w - 0.01 * jax.grad(loss)(w, x))
    w = jax.numpy.eye(3)
    for step in range(5):
        w = train(w, jax.numpy.arange(6.0).reshape(2, 3) - step)


def small_beside_large(small):
    weights = {"large": jax.numpy.full(3, 1e4), "small": jax.numpy.full(3, float(small))}
    gradient = jax.grad(lambda weights: sum((each**2).sum() for each in weights.values()))
    train = jax.jit(lambda weights: jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradient(weights)))
    for _ in range(5):
        weights = train(weights)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
