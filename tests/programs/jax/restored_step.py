"""Training with dropout that fails in step 2: `restored_step.py train|restore linen|nnx|keras`.

`restore` loads the stop in `stops` into state from another seed, and runs the failing pass again. It prints the
optimizer's count after that, and why a tree that does not fit is refused.
"""

import json
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
from flax.training.train_state import TrainState

import tb_debugger_plugin as tbdbg

batches = np.random.default_rng(0).uniform(1, 2, (4, 8, 3)).astype("float32")
batches[2, 5] = 0


def loss_of(outputs, x):
    return jnp.square(outputs).mean() + jnp.where(x.min() > 0, 0, jnp.log(x.min()))


# Each of the next three trains, or with a `stop` returns the restored pass's outputs and the optimizer's count.


def in_linen(seed, stop=None):
    @jax.jit
    def step(state, x, key):
        def outputs(params):
            return state.apply_fn(params, x, rngs=key)

        gradients = jax.grad(lambda params: loss_of(outputs(params), x))(state.params)
        return state.apply_gradients(grads=gradients), outputs(state.params)

    model = nn.Sequential([nn.Dense(4), nn.Dropout(0.5, deterministic=False), nn.Dense(1)])
    params = model.init(jax.random.key(seed), batches[0])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))
    if stop:
        restored = stop.restore(state)
        state, outputs = step(restored["model"], restored["x"], restored["key"])
        return outputs, state.opt_state[0].count
    for at, x in enumerate(batches):
        state, _ = step(state, x, jax.random.key(at))
    return None


def in_nnx(seed, stop=None):
    from flax import nnx

    @nnx.jit
    def step(model, optimizer, x):
        gradients, outputs = nnx.grad(lambda model: (loss_of(outputs := model(x), x), outputs), has_aux=True)(model)
        optimizer.update(model, gradients)
        return outputs

    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.Linear(4, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    if stop:
        restored = stop.restore(model, optimizer)
        return step(model, optimizer, restored["x"]), optimizer.opt_state[0].count[...]
    for x in batches:
        step(model, optimizer, x)
    return None


def in_keras(seed, stop=None):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4), layers.Dropout(0.5), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.1), lambda x, outputs: loss_of(outputs, x))
    if stop:
        restored = stop.restore(model, model.optimizer)
        return model(restored["input"], training=True), model.optimizer.iterations + 1
    for x in batches:
        model.train_on_batch(x, x)
    return None


def train(job):
    job(seed=0)


def restore(job):
    stop = tbdbg.load("stops")
    outputs, count = job(seed=1, stop=stop)
    name = next(each for each in ("sequential", "output") if each in stop.tensors)
    np.testing.assert_allclose(outputs, stop.tensors[name], rtol=1e-4, atol=1e-6)
    try:
        stop.restore({"w": jnp.ones(2)})
    except ValueError as error:
        print(json.dumps([int(count), str(error)]))


if __name__ == "__main__":
    globals()[sys.argv[1]](globals()[f"in_{sys.argv[2]}"])
