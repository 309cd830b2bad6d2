"""Jitted calls that differentiate, and then return either the new weights or something to update them with.

`updates.py CASE...` runs each in a checked block of its own, and prints the outcomes as JSON.
"""

import json
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import tb_debugger_plugin as tbdbg


def outcome(finish):
    """Return whether the results are checked as weights. A NaN rate spoils them, but not the gradients."""

    @jax.jit
    def step(w, x, rate):
        return finish(w, jax.grad(lambda w: (x @ w["a"] @ w["b"]).mean())(w), rate)

    try:
        with tbdbg.check():
            step({"a": np.eye(3) + 1, "b": np.eye(3) + 2}, np.ones((2, 3)), np.nan)
    except tbdbg.Fault:
        return True
    return False


def for_each_weight(rule):
    return lambda w, g, rate: jax.tree.map(lambda w, g: rule(w, g, rate), w, g)


def projected(project):
    return for_each_weight(lambda w, g, rate: project(w - rate * g))


def updates_of(make, w, g, rate):
    optimizer = make(rate)
    return optimizer.update(g, optimizer.init(w), w)[0]


squashed = projected(jnp.tanh)
rounded = projected(lambda w: jnp.round(w * 128) / 128)
under_a_max_norm = projected(lambda w: w * jnp.minimum(1, 3 / jnp.linalg.norm(w, axis=0)))
soft_thresholded = projected(lambda w: jnp.sign(w) * jnp.maximum(abs(w) - 0.01, 0))
made_orthogonal = projected(lambda w: jnp.linalg.qr(w)[0])
mirror_descent = for_each_weight(lambda w, g, rate: jax.nn.softmax(jnp.log(w) - rate * g))
decayed_and_squashed = for_each_weight(lambda w, g, rate: jnp.tanh((1 - 0.1 * rate) * w - rate * g))


def as_one_vector(w, g, rate):
    vector, unravel = ravel_pytree(w)
    return unravel(vector - rate * ravel_pytree(g)[0])


def projected_by_optax(w, g, rate):
    return optax.projections.projection_l2_ball(optax.apply_updates(w, updates_of(optax.adamw, w, g, rate)))


gradient_with_decay = for_each_weight(lambda w, g, rate: g + rate * w)
gradient_with_l1 = for_each_weight(lambda w, g, rate: g + rate * jnp.sign(w))
gradient_on_a_sphere = for_each_weight(lambda w, g, rate: g - w * (rate * w * g).sum())
gradient_clipped_by_the_weight = partial(updates_of, optax.adaptive_grad_clip)
updates_of_adamw = partial(updates_of, optax.adamw)
updates_of_lamb = partial(updates_of, optax.lamb)


if __name__ == "__main__":
    print(json.dumps({name: outcome(globals()[name]) for name in sys.argv[1:]}))
