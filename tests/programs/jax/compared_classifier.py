"""The classifier of `support/compared_jobs.py`, in Flax Linen."""

import argparse

import flax.linen as nn
import jax
import numpy as np
import optax

SHIFTS = {
    "plain": lambda x: x * 3 + x * 0.7,
    "reordered": lambda x: x * 3.7,
    "cancelling": lambda x: (x + 300) * 1.1 - 330,
}

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--eps", type=float, default=1e-5)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--weight-decay", type=float, default=0.0)
parser.add_argument("--shift", choices=SHIFTS, default="plain")
parser.add_argument("--gelu", action="store_true")
parser.add_argument("--bfloat16", action="store_true")
parser.add_argument("--detach", action="store_true", help="cut the gradient after the activation")
parser.add_argument("--other-mask", action="store_true", help="draw another dropout mask")
parser.add_argument("--reshuffle", action="store_true", help="shuffle the data at step 2")
parser.add_argument("--lose-state", action="store_true", help="start the optimizer afresh at step 2")
options = parser.parse_args()

rng = np.random.default_rng(0)
x, y = rng.normal(size=(64, 12)).astype("float32"), rng.integers(4, size=64).astype("int32")
order = np.arange(64)


class Act(nn.Module):
    def __call__(self, x):
        return nn.gelu(x) if options.gelu else nn.relu(x)


class Shift(nn.Module):
    def __call__(self, x):
        return SHIFTS[options.shift](x)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        dtype = "bfloat16" if options.bfloat16 else None
        x = nn.Dense(32, name="hidden", dtype=dtype)(x)
        x = nn.LayerNorm(epsilon=options.eps, name="norm", dtype=dtype)(x)  # norm, cut
        x = Act(name="act")(x)  # act
        if options.detach:
            x = jax.lax.stop_gradient(x)
        x = nn.Dropout(options.dropout, deterministic=False, name="drop")(x)
        x = Shift(name="shift")(x)  # shift
        return nn.Dense(4, name="head")(x)


@jax.jit
def train(params, state, x, y):
    def loss_of(params):
        logits = Model().apply({"params": params}, x, rngs={"dropout": jax.random.key(5 + options.other_mask)})
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    updates, state = optimizer.update(jax.grad(loss_of)(params), state, params)  # model
    return optax.apply_updates(params, updates), state  # update


params = jax.jit(Model().init)(jax.random.key(options.seed), x)["params"]
optimizer = optax.adamw(1e-2, weight_decay=options.weight_decay)
state = optimizer.init(params)
for step in range(8):
    if step == 2 and options.reshuffle:
        order = rng.permutation(64)
    if step == 2 and options.lose_state:
        state = optimizer.init(params)
    rows = order[8 * step : 8 * step + 8]
    params, state = train(params, state, x[rows], y[rows])
