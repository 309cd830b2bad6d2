"""Models that only infer, and give a NaN for row 2 or deal with one. A guilty line ends in a comment.

`inference.py CASE...` runs each in a checked block of its own, and prints the outcomes as JSON.
"""

import json
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import lax

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.launch.attachment import Attachment

X = np.ones((5, 3), "float32")
X[2, 1] = -1
KEY = jax.random.key(0)
EYE = np.eye(3, dtype="float32")
PARAMS = {"params": {"Dense_0": {"kernel": EYE, "bias": np.zeros(3, "float32")}}}


def root(x):
    return jnp.sqrt(x)  # origin


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return root(nn.Dense(3)(x))


class Root(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return root(self.weight @ x)


def linen_eagerly():
    Net().apply(PARAMS, X)


def generating_in_a_while_loop():
    def extend(state):
        at, tokens = state
        logits = lax.cond(at > 0, lambda: Net().apply(PARAMS, x_of(tokens, at)), lambda: jnp.zeros((5, 3)))
        return at + 1, jax.random.categorical(KEY, logits)

    def x_of(tokens, at):
        return jnp.where(at == 2, X, 1) + 0 * tokens[:, None]

    jax.jit(lambda tokens: lax.while_loop(lambda state: state[0] < 4, extend, (0, tokens)))(np.zeros(5, "int32"))


def sampling_in_a_bare_scan():
    params = {"w": jnp.eye(3)}

    @jax.jit
    def sample(x):
        return lax.scan(lambda x, _: (x, root(x @ params["w"]).argmax(1)), x, length=2)[1]

    sample(X)


def equinox_under_vmap():
    jax.vmap(Root(jnp.eye(3)))(X)


def equinox_jitted():
    eqx.filter_jit(lambda model, x: jax.vmap(model)(x))(Root(jnp.eye(3)), X)


def keras_model():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, root, kernel_initializer="identity")])


def keras_predicting():
    model = keras_model()
    model.compile(steps_per_execution=2)
    model.predict(np.concatenate([abs(X), X]), 5, verbose=0)


def keras_eagerly():
    keras_model()(X)


def nnx_with_a_negative_variance():
    from flax import nnx

    model = nnx.Sequential(nnx.BatchNorm(3, use_running_average=True, rngs=nnx.Rngs(0)))
    model.layers[0].var[...] = -jnp.ones(3)
    model(X)  # origin


def masked():
    jax.jit(lambda params, x: jnp.where(x > 0, Net().apply(params, abs(x)), -jnp.inf))(PARAMS, X)


def dropping_the_bad_row():
    jax.jit(lambda params, x: Net().apply(params, x)[:2].argmax(1))(PARAMS, X)


def with_an_empty_class():
    @jax.jit
    def means(params, x):
        return jax.ops.segment_sum(x @ params["w"], np.zeros(5, int), 2) / np.array([[5], [0]])

    means({"w": EYE}, X)


def outcome(case):
    try:
        with tbdbg.check():
            outputs = Attachment.current.session.faults.outputs
            case()
    except tbdbg.Fault as fault:
        rows = [each["row"] for each in fault.report["examples"] or ()]
        return {"line": fault.report["origin"]["source"], "rows": rows, "text": str(fault)}
    return {"checked": outputs.checked, "bad": outputs.bad}


if __name__ == "__main__":
    print(json.dumps({name: outcome(globals()[name]) for name in sys.argv[1:]}))
