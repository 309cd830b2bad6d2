"""A saved stop gives fresh state the values of the failing step, which then fails again in the same way."""

import pytest

DATA = """
import json, sys
import flax.linen as nn, jax, jax.numpy as jnp, keras, numpy as np, optax
from flax import nnx
from flax.training.train_state import TrainState
import tb_debugger_plugin as tbdbg
batches = np.random.default_rng(0).uniform(1, 2, (4, 8, 3)).astype("float32")
batches[2, 5] = 0
def loss_of(outputs, x):
    return jnp.square(outputs).mean() + jnp.where(x.min() > 0, 0, jnp.log(x.min()))
"""
# Each makes `parts` to restore, trains them with `train`, and has `step` run a restored batch with dropout.
LINEN = """
model = nn.Sequential([nn.Dense(4), nn.Dropout(0.5, deterministic=False), nn.Dense(1)])
params = model.init(jax.random.key(seed), batches[0])
parts = [TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))]
@jax.jit
def step(state, x, key):
    outputs = lambda params: state.apply_fn(params, x, rngs=key)
    gradients = jax.grad(lambda params: loss_of(outputs(params), x))(state.params)
    return state.apply_gradients(grads=gradients), outputs(state.params)
def train(at):
    parts[0], outputs = step(parts[0], batches[at], jax.random.key(at))
    return outputs
def again(restored):
    parts[0], outputs = step(restored["model"], restored["x"], restored["key"])
    return outputs, parts[0].opt_state[0].count
"""
NNX = """
rngs = nnx.Rngs(seed)
model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.Linear(4, 1, rngs=rngs))
parts = model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
@nnx.jit
def step(model, optimizer, x):
    gradients, outputs = nnx.grad(lambda model: (loss_of(outputs := model(x), x), outputs), has_aux=True)(model)
    optimizer.update(model, gradients)
    return outputs
train = lambda at: step(*parts, batches[at])
again = lambda restored: (step(*parts, restored["x"]), parts[1].opt_state[0].count[...])
"""
KERAS = """
keras.utils.set_random_seed(seed)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.1), lambda x, outputs: loss_of(outputs, x))
parts = model, model.optimizer
train = lambda at: model.train_on_batch(batches[at], batches[at])
again = lambda restored: (model(restored["input"], training=True), model.optimizer.iterations + 1)
"""
RESTORE = """
stop = tbdbg.load("stops")
outputs, count = again(stop.restore(*parts))
name = next(each for each in ("sequential", "output") if each in stop.tensors)
np.testing.assert_allclose(outputs, stop.tensors[name], rtol=1e-4, atol=1e-6)
try:
    stop.restore({"w": jnp.ones(2)})
except ValueError as error:
    print(json.dumps([int(count), str(error)]))
"""


@pytest.mark.parametrize("source", [LINEN, NNX, KERAS], ids=["linen", "nnx", "keras"])
def test_the_failing_pass_comes_again_with_its_dropout_and_its_optimizer(check_jax, warm, script, source):
    check_jax(DATA, "seed = 0", source, "for at in range(4): train(at)", flags=["--save=stops"], status=3)
    count, error = warm("jax", script(DATA, "seed = 1", source, RESTORE)).result()
    assert count == 3 and "does not fit" in error
