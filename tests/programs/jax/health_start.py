"""A classifier in plain JAX that starts badly, or well: `health_start.py CASE`."""

import sys

import jax
import numpy as np
import optax

case = sys.argv[1]
random = np.random.default_rng(0)
scale = 2 if case == "large_weights" else 0.15
weights = {name: scale * random.normal(size=shape) for name, shape in {"hidden": (48, 64), "head": (64, 10)}.items()}


def loss_of(weights, x, y):
    logits = jax.nn.relu(x @ weights["hidden"]) @ weights["head"]
    if case == "pixels_with_two_classes":
        return optax.sigmoid_binary_cross_entropy(logits[:, 0], y > 4).mean()
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).sum()


@jax.jit
def train(weights, x, y):
    loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)
    return jax.tree.map(lambda weight, gradient: weight - 1e-7 * gradient, weights, gradients), loss


for _ in range(3):
    x = random.random((16, 48), np.float32) * (255 if case.startswith("pixels") else 1)
    weights, loss = train(weights, x, random.integers(10, size=16))
