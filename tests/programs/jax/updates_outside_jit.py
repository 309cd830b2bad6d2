"""Updates that are not in their gradient's call: `updates_outside_jit.py BAD_STEP CASE...`.

Each case trains on six batches of which one is bad, and then on the five good ones. It prints as JSON whether the two
runs have left the same weights and optimizer state, and whether the gradients' norms could be logged.
"""

import json
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

BATCHES = list(np.random.default_rng(0).uniform(1, 2, (6, 8, 3)).astype("float32"))
ADAMW = optax.adamw(0.1, weight_decay=0.1)
norms = []


def loss_of(params, x):
    (weight,) = params.values()
    return jnp.square(jnp.log(x) @ weight - 1).mean()


def logged(gradients):
    norms.append(float(jnp.linalg.norm(*gradients.values())))
    return gradients


jitted_gradient = jax.jit(jax.grad(loss_of))


def gradient(params, x):
    return logged(jitted_gradient(params, x))


def added(params, updates):
    return jax.tree.map(jnp.add, params, updates)


def with_optax(tx, differentiate=gradient, apply=optax.apply_updates):
    def train(params, batches):
        state = tx.init(params)
        for x in batches:
            updates, state = tx.update(differentiate(params, x), state, params)
            params = apply(params, updates)
        return params, state

    return train


optax_adamw = with_optax(ADAMW)
eager_gradient = with_optax(optax.sgd(0.1, 0.9), lambda *given: logged(jax.grad(loss_of)(*given)), eqx.apply_updates)
scaled_and_added_by_hand = with_optax(ADAMW, lambda *given: jax.tree.map(lambda g: g / 2, gradient(*given)), added)
applied_in_jit = with_optax(ADAMW, apply=jax.jit(added))
multi_steps = with_optax(optax.MultiSteps(optax.sgd(0.1, 0.9), 2))


def with_a_moving_average(params, batches):
    def loss_and_mean(params, mean, x):
        return loss_of(params, x), 0.9 * mean + 0.1 * jnp.log(x).mean(0)

    mean = jnp.zeros(3)
    for x in batches:
        gradients, mean = jax.grad(loss_and_mean, has_aux=True)(params, mean, x)
        params = jax.tree.map(lambda w, g: w - 0.1 * g, params, gradients)
    return params, mean


def train_state(params, batches):
    state = TrainState.create(apply_fn=None, params=params, tx=ADAMW)
    for x in batches:
        state = state.apply_gradients(grads=gradient(state.params, x))
    return state.params, state.opt_state


def in_nnx(params, batches):
    from flax import nnx

    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)
    for x in batches:
        optimizer.update(model, nnx.grad(lambda model, x: jnp.square(model(jnp.log(x))).mean())(model, x))
    return nnx.state(model), nnx.state(optimizer.opt_state)


def plain_descent(params, batches):
    for x in batches:
        params = jax.tree.map(lambda w, g: w - 0.1 * g, params, gradient(params, x))
    return params


def momentum_by_hand(params, batches):
    velocity = jax.tree.map(jnp.zeros_like, params)
    for x in batches:
        velocity = jax.tree.map(lambda v, g: 0.9 * v - 0.1 * g, velocity, gradient(params, x))
        params = added(params, velocity)
    return params, velocity


def unpacked_optax(params, batches):
    init, update = ADAMW
    state = init(params)
    for x in batches:
        updates, state = update(gradient(params, x), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def outcome(name, bad):
    def trained(batches):
        return jax.tree.leaves(globals()[name]({name: jnp.ones((3, 2))}, batches))

    before, after = BATCHES[:bad], BATCHES[bad + 1 :]
    norms.clear()
    skipped = trained([*before, -BATCHES[bad], *after])
    is_same = all(map(np.allclose, skipped, trained([*before, *after])))
    return [is_same, bool(np.isfinite(norms).all())]


print(json.dumps({name: outcome(name, int(sys.argv[1])) for name in sys.argv[2:]}))
