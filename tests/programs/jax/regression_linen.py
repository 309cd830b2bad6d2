"""The regression of `support/flavours.py`, in Flax Linen. Options: steps=N, bad=STEP, print=1.

Importing it defines the step and trains nothing.
"""

import json
import sys
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax

options = dict(each.split("=") for each in sys.argv[1:])
steps = int(options.get("steps", 6))
rng = np.random.default_rng(0)
x, y = rng.normal(size=(6, 4, 3)).astype("float32"), rng.normal(size=(6, 4, 1)).astype("float32")
first, second = rng.normal(size=(3, 5)).astype("float32") / 8, rng.normal(size=(5, 1)).astype("float32") / 8
if "bad" in options:
    x[int(options["bad"]), 2, 1] = -100
losses = []


class Root(nn.Module):
    def __call__(self, x):
        return jax.numpy.sqrt(x + 50)  # root


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Root(name="root")(x)
        x = nn.Dense(5, use_bias=False, name="hidden")(x)  # hidden
        return nn.Dense(1, use_bias=False, name="head")(x * 2)


@partial(jax.jit, donate_argnums=(0, 1))
def train(params, state, x, y):
    loss, gradients = jax.value_and_grad(lambda p: ((Model().apply({"params": p}, x) - y) ** 2).mean())(params)
    if "print" in options:
        jax.debug.print("loss {}", loss)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


params = jax.device_put({"hidden": {"kernel": first}, "head": {"kernel": second}})
optimizer = optax.inject_hyperparams(optax.sgd)(0.001)
state = optimizer.init(params)

if __name__ == "__main__":
    for step in range(steps):
        params, state, loss = train(params, state, x[step % 6], y[step % 6])
        losses.append(float(loss))
    print(json.dumps({"losses": losses[:6], "weight": params["hidden"]["kernel"].tolist()}))
