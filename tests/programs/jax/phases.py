"""Training that changes its way after three steps, and has a bad batch at step 5: `phases.py FIRST-SECOND...`.

It prints as JSON where each fault was placed.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tb_debugger_plugin as tbdbg

BATCHES = np.random.default_rng(0).uniform(1, 2, (7, 8, 3)).astype("float32")
BATCHES[5, 3, 1] = -1
ADAM = optax.adam(0.1)


def loss_of(weights, x):
    return jnp.square(jnp.log(x) @ weights - 1).mean()


def update(weights, state, gradients):
    updates, state = ADAM.update(gradients, state)
    return optax.apply_updates(weights, updates), state


gradient_of, jitted_update = jax.jit(jax.grad(lambda w, x: loss_of(w, x))), jax.jit(update)


@jax.jit
def fused(weights, state, x):
    return update(weights, state, jax.grad(loss_of)(weights, x))


def split(weights, state, x):
    return jitted_update(weights, state, gradient_of(weights, x))


def optax_outside(weights, state, x):
    return update(weights, state, gradient_of(weights, x))


def by_hand(weights, state, x):
    return weights - 0.1 * gradient_of(weights, x), state


def eager(weights, state, x):
    return update(weights, state, jax.grad(loss_of)(weights, x))


def scanned(weights, state, x):
    return jax.lax.scan(lambda carry, x: (fused(*carry, x), None), (weights, state), x[None])[0]


def restored(weights, state, x):
    return split(weights + 0 if (x == BATCHES[3]).all() else weights, state, x)


def outcome(first, second):
    weights = jnp.ones(3)
    state = ADAM.init(weights)
    try:
        with tbdbg.check():
            for step, x in enumerate(BATCHES):
                weights, state = globals()[first if step < 3 else second](weights, state, x)
    except tbdbg.Fault as fault:
        return [fault.report["step"], fault.report["origin"]["op"], [each["row"] for each in fault.report["examples"]]]
    return None


if __name__ == "__main__":
    print(json.dumps({name: outcome(*name.split("-")) for name in sys.argv[1:]}))
