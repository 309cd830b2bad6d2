"""Training by other means than `jax.grad`, beside a step that uses it: `unseen_training.py CASE...` prints the gaps."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.launch.attachment import Attachment

X = np.eye(3, dtype="float32")


def loss_of(params, x=X):
    return jnp.square(x @ params["w"] - 2).mean()


def descended(params, gradients):
    return {"w": params["w"] - 0.1 * gradients["w"]}


def by_vjp(params):
    return descended(params, *jax.vjp(loss_of, params)[1](1.0))


step = jax.jit(lambda params: descended(params, jax.grad(loss_of)(params)))


def repeated(update):
    def train(params):
        for _ in range(5):
            params = update(params)

    return train


jitted_vjp, eager_vjp = repeated(jax.jit(by_vjp)), repeated(by_vjp)
evolution = repeated(jax.jit(lambda params: {"w": params["w"] + 0.1 * (loss_of({"w": params["w"] + 0.1}) < 1)}))


def vjp_in_a_scan(params):
    jax.lax.scan(lambda params, _: (by_vjp(params), None), params, length=3)


def another_model_by_jacobian(params):
    other = {"w": jnp.ones((3, 2))}
    for _ in range(3):
        params, other = step(params), descended(other, jax.jacrev(loss_of)(other))


def only_looking(params):
    clip = jax.jit(lambda params: {"w": params["w"].clip(-5, 5)})
    for scale in range(5):
        jax.vjp(loss_of, params), jax.vjp(lambda x: x @ params["w"], jnp.array(X * scale))
        params = clip(step(params))


def outcome(case):
    with tbdbg.check():
        case(step({"w": jnp.ones(3)}))
        return list(Attachment.current.session.program.findings.gaps.values())


print(json.dumps({name: outcome(globals()[name]) for name in sys.argv[1:]}))
