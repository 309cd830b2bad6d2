"""A classifier with one silent bug, named for the rule that finds it: `health_bugs.py RULE|look-alikes`."""

import sys
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax


def same(x):
    return x


def train(
    bias=0,
    activate=nn.relu,
    cut=same,
    last=same,
    criterion=optax.softmax_cross_entropy_with_integer_labels,
    rate=1e-3,
    tag=lambda at: 0,
    has_empty_row=False,
    steps=70,
    keeps=True,
    dtype="float32",
):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(16, bias_init=nn.initializers.constant(bias))(x)  # first
            return last(nn.Dense(3)(cut(activate(x))))

    def loss_of(params, x):
        return criterion(Net().apply(params, x), x[:, :3].argmax(1)).mean()  # loss

    @partial(jax.jit, static_argnums=3)
    def step(params, state, x, tag):
        updates, state = optimizer.update(jax.grad(loss_of)(params, x), state)  # gradient
        return optax.apply_updates(params, updates), state  # update

    validation = np.ones((4, 6), "float32")
    if has_empty_row:
        validation[1] = 0
    optimizer = optax.adam(rate)
    params = jax.jit(Net().init)(jax.random.key(0), validation)
    params = jax.tree.map(lambda each: each.astype(dtype), params)
    state = optimizer.init(params)
    evaluate = jax.jit(loss_of)
    for at, x in enumerate(np.random.default_rng(0).normal(size=(steps, 32, 6)).astype("float32")):
        new, state = step(params, state, x, tag(at))  # step
        params = new if keeps else params
        evaluate(params, validation)


def column_against_row(out, y):
    return (out[:, :1] - y) ** 2  # target


def divided_by_0_if_flat(x):
    return x / ((x.var(1, keepdims=True) > 1e-3) * 1.0)  # gap


CASES = {
    "dead-relu": {"bias": -20},
    "saturated": {"bias": 20, "activate": nn.tanh},
    "double-softmax": {"last": nn.softmax},
    "broadcast-loss": {"criterion": column_against_row},
    "no-gradient": {"cut": jax.lax.stop_gradient},
    "never-changes": {"rate": 0.0},
    "nothing-trained": {"criterion": lambda out, y: 0 * out, "steps": 12},
    "rate-collapsed": {"rate": optax.linear_schedule(1e-3, 0, 5), "steps": 20},
    "rounded-updates": {"rate": 1e-5, "dtype": "bfloat16", "steps": 12},
    "result-dropped": {"keeps": False, "steps": 20},
    "retracing": {"tag": same, "steps": 6},
    "unused-nonfinite": {"has_empty_row": True, "activate": divided_by_0_if_flat},
    "look-alikes": {
        "bias": 20,
        "activate": nn.gelu,
        "tag": lambda at: at % 6,
        "rate": optax.cosine_decay_schedule(1e-3, 66),
    },
}

if __name__ == "__main__":
    train(**CASES[sys.argv[1]])
