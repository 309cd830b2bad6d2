"""One small regression, written for each way of training, and its numbers worked out with NumPy.

The layers are `root` (the square root of the input plus 50), `hidden` and `head`. Each script prints its
losses and final weights as JSON. With `bad=N`, the batch of step N makes `root` give a NaN.
"""

from dataclasses import dataclass

import numpy as np

RATE = 0.001
DATA = """
import json, sys
import numpy as np
options = dict(each.split("=") for each in sys.argv[1:])
steps = int(options.get("steps", 6))
rng = np.random.default_rng(0)
x, y = rng.normal(size=(6, 4, 3)).astype("float32"), rng.normal(size=(6, 4, 1)).astype("float32")
first, second = rng.normal(size=(3, 5)).astype("float32") / 8, rng.normal(size=(5, 1)).astype("float32") / 8
if "bad" in options:
    x[int(options["bad"]), 2, 1] = -100
losses = []
"""
TORCH = """
import torch
from torch import nn
class Root(nn.Module):
    def forward(self, x):
        return (x + 50).sqrt()  # root
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.root, self.hidden, self.head = Root(), nn.Linear(3, 5, bias=False), nn.Linear(5, 1, bias=False)
    def forward(self, x):
        x = self.root(x)
        x = self.hidden(x)  # hidden
        return self.head(x * 2)
model = Model()
model.hidden.weight.data, model.head.weight.data = torch.tensor(first.T.copy()), torch.tensor(second.T.copy())
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for step in range(steps):
    loss = (model(torch.tensor(x[step % 6])) - torch.tensor(y[step % 6])).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(json.dumps({"losses": losses[:6], "weight": model.hidden.weight.T.tolist()}))
"""
KERAS_MODEL = """
import keras
class Root(keras.layers.Layer):
    def call(self, x):
        return keras.ops.sqrt(x + 50)  # root
inputs = keras.Input((3,))
z = Root(name="root")(inputs)
z = keras.layers.Dense(5, use_bias=False, name="hidden")(z)  # hidden
model = keras.Model(inputs, keras.layers.Dense(1, use_bias=False, name="head")(z * 2))
model.set_weights([first, second])
optimizer = keras.optimizers.SGD(0.001)
"""
FIT = """
class Log(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        losses.append(float(logs["loss"]))
        self.model.reset_metrics()
model.compile(optimizer, "mse", {})
batches = np.arange(steps) % 6
model.fit(x[batches].reshape(-1, 3), y[batches].reshape(-1, 1), 4, shuffle=False, verbose=0, callbacks=[Log()])
"""
TAPE = """
import tensorflow as tf
@({})
def train(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x) - y))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss
for step in range(steps):
    losses.append(float(train(tf.constant(x[step % 6]), tf.constant(y[step % 6]))))
"""
KERAS_END = """
print(json.dumps({"losses": losses[:6], "weight": model.get_weights()[0].tolist()}))
"""
LINEN = """
from functools import partial
import flax.linen as nn
import jax, optax
class Root(nn.Module):
    def __call__(self, x):
        return jax.numpy.sqrt(x + 50)  # root
class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Root(name="root")(x)
        x = nn.Dense(5, use_bias=False, name="hidden")(x)  # hidden
        return nn.Dense(1, use_bias=False, name="head")(x * 2)
params = jax.device_put({"hidden": {"kernel": first}, "head": {"kernel": second}})
optimizer = optax.inject_hyperparams(optax.sgd)(0.001)
@partial(jax.jit, donate_argnums=(0, 1))
def train(params, state, x, y):
    loss, gradients = jax.value_and_grad(lambda p: ((Model().apply({"params": p}, x) - y) ** 2).mean())(params)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss
state = optimizer.init(params)
for step in range(steps):
    params, state, loss = train(params, state, x[step % 6], y[step % 6])
    losses.append(float(loss))
print(json.dumps({"losses": losses[:6], "weight": params["hidden"]["kernel"].tolist()}))
"""
NNX = """
import jax, optax
from flax import nnx
class Root(nnx.Module):
    def __call__(self, x):
        return jax.numpy.sqrt(x + 50)  # root
class Model(nnx.Module):
    def __init__(self):
        self.root = Root()
        self.hidden = nnx.Linear(3, 5, use_bias=False, kernel_init=lambda *_: jax.device_put(first), rngs=rngs)
        self.head = nnx.Linear(5, 1, use_bias=False, kernel_init=lambda *_: jax.device_put(second), rngs=rngs)
    def __call__(self, x):
        x = self.root(x)
        x = self.hidden(x)  # hidden
        return self.head(x * 2)
@nnx.jit
def train(model, optimizer, x, y):
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss
rngs = nnx.Rngs(0)
model = Model()
optimizer = nnx.Optimizer(model, optax.inject_hyperparams(optax.sgd)(0.001), wrt=nnx.Param)
for step in range(steps):
    losses.append(float(train(model, optimizer, x[step % 6], y[step % 6])))
print(json.dumps({"losses": losses[:6], "weight": model.hidden.kernel[...].tolist()}))
"""


@dataclass(frozen=True)
class Flavour:
    framework: str
    source: str
    weight: str = "hidden/kernel"
    input: str = "input"  # This is its name in a saved stop's batch.

    def oriented(self, array):
        """As [inputs, outputs], whichever way the framework keeps a kernel."""
        return array.T if self.weight == "hidden.weight" else array


FLAVOURS = {
    "torch": Flavour("torch", DATA + TORCH, "hidden.weight"),
    "keras-fit": Flavour("tensorflow", DATA + KERAS_MODEL + FIT.format("") + KERAS_END),
    "tf-eager": Flavour("tensorflow", DATA + KERAS_MODEL + TAPE.format("lambda f: f") + KERAS_END),
    "tf-xla": Flavour("tensorflow", DATA + KERAS_MODEL + TAPE.format("tf.function(jit_compile=True)") + KERAS_END),
    "keras-torch": Flavour("keras-torch", DATA + KERAS_MODEL + FIT.format("") + KERAS_END),
    "linen": Flavour("jax", DATA + LINEN, input="x"),
    "nnx": Flavour("jax", DATA + NNX, input="x"),
    "keras-jax": Flavour("jax", DATA + KERAS_MODEL + FIT.format("") + KERAS_END),
}


def expected(steps=6, skip=None):
    """For each step, its tensors by name; and the final weight."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 4, 3)), rng.normal(size=(6, 4, 1))
    first, second = rng.normal(size=(3, 5)) / 8, rng.normal(size=(5, 1)) / 8
    rows = []
    for step in range(steps):
        root = np.sqrt(x[step % 6] + 50)
        hidden = root @ first
        error = 2 * hidden @ second - y[step % 6]
        head_gradient = 2 * error / error.size
        hidden_gradient = 2 * head_gradient @ second.T
        weight_gradient = root.T @ hidden_gradient
        rows.append(
            {
                "input": x[step % 6], "target": y[step % 6], "root": root, "hidden": hidden, "loss": np.mean(error**2),
                "hidden.grad": hidden_gradient, "weight": first, "weight.grad": weight_gradient,
            }
        )  # fmt: skip
        if step != skip:
            first, second = first - RATE * weight_gradient, second - RATE * 2 * hidden.T @ head_gradient
    return rows, first
