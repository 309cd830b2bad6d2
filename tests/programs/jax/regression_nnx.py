"""The regression of `support/flavours.py`, in Flax NNX. Options: steps=N, bad=STEP."""

import json
import sys

import jax
import numpy as np
import optax
from flax import nnx

options = dict(each.split("=") for each in sys.argv[1:])
steps = int(options.get("steps", 6))
rng = np.random.default_rng(0)
x, y = rng.normal(size=(6, 4, 3)).astype("float32"), rng.normal(size=(6, 4, 1)).astype("float32")
first, second = rng.normal(size=(3, 5)).astype("float32") / 8, rng.normal(size=(5, 1)).astype("float32") / 8
if "bad" in options:
    x[int(options["bad"]), 2, 1] = -100
losses = []


class Root(nnx.Module):
    def __call__(self, x):
        return jax.numpy.sqrt(x + 50)  # root


class Model(nnx.Module):
    def __init__(self):
        self.root = Root()
        self.hidden = nnx.Linear(3, 5, use_bias=False, kernel_init=lambda *_: jax.device_put(first), rngs=rngs)
        self.head = nnx.Linear(5, 1, use_bias=False, kernel_init=lambda *_: jax.device_put(second), rngs=rngs)

    def __call__(self, x):
        x = self.root(x)
        x = self.hidden(x)  # hidden
        return self.head(x * 2)


@nnx.jit
def train(model, optimizer, x, y):
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


rngs = nnx.Rngs(0)
model = Model()
optimizer = nnx.Optimizer(model, optax.inject_hyperparams(optax.sgd)(0.001), wrt=nnx.Param)
for step in range(steps):
    losses.append(float(train(model, optimizer, x[step % 6], y[step % 6])))
print(json.dumps({"losses": losses[:6], "weight": model.hidden.kernel[...].tolist()}))
