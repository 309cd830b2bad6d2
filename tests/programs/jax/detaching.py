"""Ways of detaching, after which nothing of the debugger may be left: `detaching.py WAY...`.

A way is `block`, `detach`, or the place of a planted failure, as in `tracing.tape:Tape.note`. For each it prints as
JSON whether the steps gave the plain results, whether a later jaxpr has a tap, and whether the debugger failed.
"""

import importlib
import json
import sys
from contextlib import nullcontext
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.launch.attachment import Attachment

X = np.ones((2, 2), "float32")
MODEL = nn.Sequential([nn.Dense(2), jnp.tanh, nn.Dense(1)])
START = MODEL.init(jax.random.key(0), X)
SGD = optax.sgd(0.1)


def job():
    """Return new functions, and what runs them. The loss is jitted by itself, and so has a trace of its own."""
    prints = []
    loss_of = jax.jit(lambda params: jax.checkpoint(MODEL.apply)(params, X).sum())

    def update(params):
        return optax.apply_updates(params, SGD.update(jax.grad(loss_of)(params), SGD.init(params))[0])

    @jax.jit(donate_argnums=0)
    def step(params):
        jax.debug.callback(lambda: prints.append(1))
        return update(params)

    def train():
        prints.clear()
        params = update(step(step(jax.tree.map(jnp.copy, START))))
        jax.effects_barrier()
        return [len(prints), *(each.tolist() for each in jax.tree.leaves(params))]

    return train, (loss_of, step, update)


def planted(place):
    module, _, name = place.partition(":")
    owner = importlib.import_module(f"tb_debugger_plugin.adapters.jax.{module}")
    *classes, name = name.split(".")
    return mock.patch.object(getattr(owner, *classes) if classes else owner, name, side_effect=KeyError("planted"))


def outcome(way, plain):
    with planted(way) if ":" in way else nullcontext(), tbdbg.check():
        train, functions = job()
        attachment = Attachment.current
        results = [train()]
        held = jax.make_jaxpr(functions[0])(START)
        if way == "detach":
            attachment.detach()
            results.append(train())
    results.append(train())
    jaxprs = [jax.make_jaxpr(each)(START) for each in functions]
    jax.core.eval_jaxpr(held.jaxpr, held.consts, *jax.tree.leaves(START))
    is_same = all(np.allclose(*pair) for each in results for pair in zip(each, plain, strict=True))
    return [
        is_same,
        "tbdbg" in f"{jaxprs} {functions[1].trace(START).jaxpr}",
        bool(attachment.session.error_boundary.error),
    ]


if __name__ == "__main__":
    plain = job()[0]()
    print(json.dumps({way: outcome(way, plain) for way in sys.argv[1:]}))
