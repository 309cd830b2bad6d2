"""One small classifier in PyTorch, Keras and Flax, and the edits that make a second run of it differ.

A comment at the end of a line names it, so that a test can say which line it expects.
"""

from typing import NamedTuple

DATA = """
import numpy as np
rng = np.random.default_rng(0)
x, y = rng.normal(size=(64, 12)).astype("float32"), rng.integers(4, size=64).astype("int32")
order = np.arange(64)
seed = 1
"""
TORCH = """
import torch
from torch import nn
torch.manual_seed(seed)
class Shift(nn.Module):
    def forward(self, x):
        return x * 3 + x * 0.7
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(12, 32)  # made
        self.norm, self.act, self.drop = nn.LayerNorm(32, eps=1e-5), nn.ReLU(), nn.Dropout(0.0)
        self.shift, self.head = Shift(), nn.Linear(32, 4)
    def forward(self, x):
        x = self.hidden(x)  # hidden
        x = self.norm(x)  # norm
        x = self.act(x)  # act, cut
        x = self.drop(x)  # drop
        x = self.shift(x)  # shift
        return self.head(x)  # head
model = Model()
def make_optimizer():
    return torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.0)
optimizer = make_optimizer()
for step in range(8):
    rows = order[8 * step : 8 * step + 8]
    logits = model(torch.tensor(x[rows]))  # model
    loss = nn.functional.cross_entropy(logits, torch.tensor(y[rows]).long())
    optimizer.zero_grad()
    loss.backward()  # loss
    optimizer.step()  # update
    print("step", step, loss.item().hex())
"""
KERAS = """
import keras
from keras import layers, ops
class Shift(layers.Layer):
    def call(self, x):
        return x * 3 + x * 0.7
z = inputs = keras.Input((12,))
z = layers.Dense(32, name="hidden")(z)  # hidden, made
z = layers.LayerNormalization(epsilon=1e-5, name="norm")(z)  # norm, cut
z = layers.Activation("relu", name="act")(z)  # act
z = layers.Dropout(0.0, name="drop", seed=5)(z)  # drop
z = Shift(name="shift")(z)  # shift
model = keras.Model(inputs, layers.Dense(4, name="head")(z))
start = np.random.default_rng(seed)
model.set_weights([start.normal(size=each.shape) / 4 if each.ndim > 1 else each for each in model.get_weights()])
def make_optimizer():
    return keras.optimizers.AdamW(1e-2, weight_decay=0.0)
model.compile(make_optimizer(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
for step in range(8):
    rows = order[8 * step : 8 * step + 8]
    model.train_on_batch(x[rows], y[rows])  # model, update
"""
LINEN = """
import flax.linen as nn
import jax, optax
class Act(nn.Module):
    def __call__(self, x):
        return nn.relu(x)
class Shift(nn.Module):
    def __call__(self, x):
        return x * 3 + x * 0.7
class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(32, name="hidden")(x)  # hidden, made
        x = nn.LayerNorm(epsilon=1e-5, name="norm")(x)  # norm, cut
        x = Act(name="act")(x)  # act
        x = nn.Dropout(0.0, deterministic=False, name="drop")(x)  # drop
        x = Shift(name="shift")(x)  # shift
        return nn.Dense(4, name="head")(x)
params = jax.jit(Model().init)(jax.random.key(seed), x)["params"]
optimizer = optax.adamw(1e-2, weight_decay=0.0)
@jax.jit
def train(params, state, x, y):
    def loss_of(params):
        logits = Model().apply({"params": params}, x, rngs={"dropout": jax.random.key(5)})
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    updates, state = optimizer.update(jax.grad(loss_of)(params), state, params)  # model
    return optax.apply_updates(params, updates), state  # update
state = optimizer.init(params)
for step in range(8):
    rows = order[8 * step : 8 * step + 8]
    params, state = train(params, state, x[rows], y[rows])
"""
JOBS = {"torch": DATA + TORCH, "tensorflow": DATA + KERAS, "jax": DATA + LINEN}

_LOOP = "for step in range(8):\n"


def at_step(step, statement):
    return {_LOOP: f"{_LOOP}    if step == {step}:\n        {statement}\n"}


def edited(source, *edits):
    """Makes each replacement that applies to this framework's script. At least one of each set must."""
    for replacements in edits:
        assert any(old in source for old in replacements), replacements
        for old, new in replacements.items():
            source = source.replace(old, new)
    return source


def line_named(source, name):
    names = (line.partition("  # ")[2].split(", ") for line in source.strip("\n").splitlines())
    return next(number for number, each in enumerate(names, 1) if name in each)


class Plant(NamedTuple):
    """This is a bug, and where `diff` must find it."""

    edits: dict
    step: int
    phase: str
    tensor: str  # It is a regular expression.
    line: str
    cause: str
    words: str


REORDERED = {"x * 3 + x * 0.7": "x * 3.7"}
DROPOUT = {"Dropout(0.0": "Dropout(0.3"}
BFLOAT16 = {
    "    logits = model(": '    with torch.autocast("cpu", torch.bfloat16): logits = model(',
    "from keras import": 'keras.mixed_precision.set_global_policy("mixed_bfloat16"); from keras import',
    'name="hidden")(x)': 'name="hidden", dtype="bfloat16")(x)',
    'name="norm")(x)': 'name="norm", dtype="bfloat16")(x)',
}
CANCELLING = {"x * 3 + x * 0.7": "(x + 300) * 1.1 - 330"}
PLANTS = {
    "epsilon": Plant(
        {"=1e-5": "=1e-6"}, 0, "forward", "norm", "norm", "computation",
        "This layer computes something else.|input agreed, bit for bit. Its weights agreed, bit for bit",
    ),
    "activation": Plant(
        {"nn.ReLU()": "nn.GELU()", '"relu"': '"gelu"', "nn.relu": "nn.gelu"}, 0, "forward", "(.*/)?act", "act",
        "computation",
        "This layer computes something else",
    ),
    "detach": Plant(
        {"self.act(x)": "self.act(x).detach()",
         "(z)  # drop": "(ops.stop_gradient(z))  # drop",
         'name="drop")(x)': 'name="drop")(jax.lax.stop_gradient(x))'},
        0, "backward", r"(act|norm)\.grad", "cut", "missing-gradient", "A gradient is missing in B",
    ),
    "weight decay": Plant(
        {"weight_decay=0.0": "weight_decay=0.01"}, 0, "optimizer", r"(hidden|head)[./](weight|kernel)", "update",
        "update", "The update differs.|B shrinks the weight by a further 0.0001 of itself",
    ),
    "reshuffle": Plant(at_step(2, "order = rng.permutation(64)"), 2, "input", "input|x", "model", "data", "other data"),
    "seed": Plant(
        {"seed = 1": "seed = 2"}, 0, "initial", r"(hidden|head)[./](weight|kernel)", "", "starting-weights",
        "other starting weights|another seed",
    ),
}  # fmt: skip
LOSE_STATE = {
    "torch": at_step(2, "optimizer = make_optimizer()"),
    "tensorflow": at_step(2, "model.compile(make_optimizer(), model.loss)"),
    "jax": at_step(2, "state = optimizer.init(params)"),
}
