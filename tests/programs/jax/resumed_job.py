"""A job that resumes at its step 1200, and then attaches: `resumed_job.py HOST:PORT`."""

import sys

import jax
import jax.numpy as jnp
import optax

import tb_debugger_plugin as tbdbg


@jax.jit
def step(w, state):
    updates, state = optimizer.update(jax.grad(lambda w: (w**2).sum())(w), state)
    return optax.apply_updates(w, updates), state


w = jnp.ones(2)
optimizer = optax.adam(0.1)
state = optax.tree_utils.tree_set(optimizer.init(w), count=jnp.int32(1200))
tbdbg.attach(sys.argv[1])
for _ in range(3):
    w, state = step(w, state)
