"""Runs in which a random tensor of the state is spoiled, by a random route at a random step: `spoiled_state.py SEEDS`.

The routes take turns, and one of them spoils nothing. It prints as JSON what each run did, and what it was told.
"""

import json
import random
import sys

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.launch.attachment import Attachment

ROUTES = ["nothing", "jitted_average", "eager_average", "evaluation", "unused_row", "last_write", "checkpoint"]
STEPS = 7
TOKENS = np.arange(4)


def loss_of(params, stats, tokens):
    hidden = params["table"][tokens] @ params["head"]["w"] + params["head"]["b"]
    return jnp.square(hidden - 1).mean(), {"mean": 0.9 * stats["mean"] + 0.1 * hidden.mean(0)}


def descended(params, gradients):
    return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, params, gradients)


def by_hand(params, stats, tokens):
    gradients, stats = gradients_of(params, stats, tokens)
    return descended(params, gradients), stats


def average(ema, params, poison):
    return optax.incremental_update(jax.tree.map(jnp.add, params, poison), ema, 0.1)


gradients_of = jax.jit(jax.grad(loss_of, has_aux=True))
fused, jitted_average = jax.jit(by_hand, donate_argnums=(0, 1)), jax.jit(average, donate_argnums=0)
evaluate = jax.jit(lambda stats, poison: {"mean": 0.9 * stats["mean"] + poison})


def train(rng, route, is_returned):
    params = {"table": jnp.ones((6, 3)) / 2, "head": {"w": jnp.eye(3, 2), "b": jnp.ones(2)}}
    stats, ema = {"mean": jnp.zeros(2)}, jax.tree.map(jnp.copy, params)
    mask = jnp.where(jnp.eye(3, 2), 0, -jnp.inf)  # It has a weight's shape, and is healthy.
    step_of, bad_step, bad = rng.choice([fused, by_hand]), rng.randrange(2, STEPS), rng.choice([np.nan, np.inf])
    leaves, structure = jax.tree.flatten(params)
    target = rng.randrange(len(leaves))
    del leaves
    for step in range(STEPS):
        params, stats = step_of(params, stats, TOKENS)
        poison = structure.unflatten([bad if (at, step) == (target, bad_step) else 0.0 for at in range(3)])
        if route == "jitted_average":
            ema = jitted_average(ema, params, poison)
        elif route == "eager_average":
            ema = average(ema, params, poison)
        elif route == "evaluation" and step == bad_step:
            stats = evaluate(stats, bad)
        elif route == "unused_row" and step == bad_step:
            params["table"] = params["table"].at[5].set(bad)
        elif route == "checkpoint" and step == bad_step:  # The bad copy is saved, and then replaced.
            ema = average(ema, params, poison)
            flax.serialization.to_bytes(ema)
            ema = jax.tree.map(jnp.copy, params)
    if route == "last_write":
        params["head"]["w"] *= bad
    return (params, stats, ema, mask) if is_returned else (None,) * 4


def outcome(seed):
    rng, route = random.Random(seed), ROUTES[seed % len(ROUTES)]
    told = []
    try:
        with tbdbg.check():
            findings = Attachment.current.session.program.findings
            params, stats, ema, mask = train(rng, route, is_returned=rng.random() < 0.5)
    except tbdbg.Fault as fault:
        told.append(f"fault: {fault.report['cause']}")
    return route, [
        *told,
        *(f"{each.rule}: {each.text}" for each in findings.standing.values()),
        *findings.gaps.values(),
    ]


print(json.dumps([outcome(seed) for seed in range(int(sys.argv[1]))]))
