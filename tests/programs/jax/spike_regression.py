"""A regression in Flax Linen, with a trouble from `spike_data.py`: `spike_regression.py TROUBLE`.

It prints each step's loss, and then its weights.
"""

import sys

import flax.linen as nn
import jax
import numpy as np
import optax
from spike_data import data, rate_at

trouble = sys.argv[1]
x, y = data(trouble)
model = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(1)])
optimizer = optax.inject_hyperparams(optax.sgd)(0.02, 0.1)


@jax.jit(donate_argnums=(0, 1))
def step(params, state, x, y):
    loss, gradients = jax.value_and_grad(lambda params: ((model.apply(params, x) - y) ** 2).mean())(params)  # call
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


params = model.init(jax.random.key(0), x)
state = optimizer.init(params)
for at in range(len(x) // 16):
    state.hyperparams["learning_rate"] = np.float32(rate_at(at, trouble))
    params, state, loss = step(params, state, x[16 * at :][:16], y[16 * at :][:16])
    print(loss)
print([each.tolist() for each in jax.tree.leaves(params)])
