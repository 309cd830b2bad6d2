"""These are ordinary training jobs that keep their own record of every batch.

Each has the layers `hidden` and `head`. Ahead of a batch, it calls `note`, which works out with NumPy what that batch
will compute from the weights as they are. The record is printed as JSON at the end.
"""

from dataclasses import dataclass

RECORD = """
import json, sys, traceback
import numpy as np
options = {name: int(value) for name, value in (each.split("=") for each in sys.argv[1:])}
parts, resumed, epochs, steps_per_epoch = options["parts"], options["resumed"], 3, 3
rng = np.random.default_rng(options["seed"])
def draw(*shape):
    return rng.normal(size=shape).astype("float32")
train_x, train_y = draw(steps_per_epoch * parts, 4, 3), draw(steps_per_epoch * parts, 4, 1)
valid_x, valid_y = draw(3, 2, 3), draw(3, 2, 1)
first, second = draw(3, 5) / 2, draw(5, 1) / 2
record, position = [], {"step": 0, "part": 0, "batch": 0}
def note(x, y, training):
    weight, head = weights()
    frames = [each.lineno for each in traceback.extract_stack() if each.filename == __file__][:-2]
    values = {"input": x, "labels": y, "hidden": x @ weight, "weight": weight}
    values["loss"] = np.mean((x @ weight @ head - y) ** 2)
    moment = [position["step"], None if training else position["batch"], position["part"]]
    record.append({"moment": moment, "frames": frames, "values": {k: v.tolist() for k, v in values.items()}})
    if training:
        done, position["part"] = divmod(position["part"] + 1, parts)
        position.update(step=position["step"] + done, batch=0)
    else:
        position["batch"] += 1
"""
END = "print(json.dumps(record))"

TORCH = """
import torch
from torch import nn
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(3, 5, bias=False), nn.Linear(5, 1, bias=False)
    def forward(self, x):
        x = self.hidden(x)  # hidden
        return self.head(x)
model = Model()
model.load_state_dict({"hidden.weight": torch.tensor(first.T), "head.weight": torch.tensor(second.T)})
weights = lambda: [each.detach().numpy().T.copy() for each in model.parameters()]
groups = [model.hidden, model.head] if options["optimizers"] == 2 else [model]
optimizers = [torch.optim.Adam(each.parameters(), 0.05) for each in groups]
for optimizer in optimizers if resumed else ():
    saved = optimizer.state_dict()
    for number, weight in enumerate(optimizer.param_groups[0]["params"]):
        saved["state"][number] = dict(step=torch.tensor(resumed), exp_avg=weight.data * 0, exp_avg_sq=weight.data * 0)
    optimizer.load_state_dict(saved)
def train_batch(x, y):
    note(x, y, True)
    loss = nn.functional.mse_loss(model(torch.tensor(x)), torch.tensor(y))  # input
    loss.backward()  # loss
    for optimizer in optimizers if position["part"] == 0 else ():
        optimizer.step()  # update
        optimizer.zero_grad()
def validate_batch(x, y):
    note(x, y, False)
    with torch.set_grad_enabled(bool(options["sloppy"] and position["step"])):
        model(torch.tensor(x))  # input
def validate():
    model.eval()
    for x, y in zip(valid_x, valid_y):
        validate_batch(x, y)
    model.train()
validate()
for epoch in range(epochs):
    for x, y in zip(train_x, train_y):
        train_batch(x, y)
    validate()
"""
KERAS_MODEL = """
import keras
inputs = keras.Input((3,))
z = keras.layers.Dense(5, use_bias=False, name="hidden")(inputs)
model = keras.Model(inputs, keras.layers.Dense(1, use_bias=False, name="head")(z))
model.set_weights([first, second])
weights = model.get_weights
"""
FIT = """
class Note(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs):
        note(train_x[batch], train_y[batch], True)
    def on_test_batch_begin(self, batch, logs):
        note(valid_x[batch], valid_y[batch], False)
optimizer = keras.optimizers.Adam(0.05, gradient_accumulation_steps=parts if parts > 1 else None)
optimizer._iterations.assign(resumed * parts)
model.compile(optimizer, "mse")
train, valid = (train_x.reshape(-1, 3), train_y.reshape(-1, 1)), (valid_x.reshape(-1, 3), valid_y.reshape(-1, 1))
quietly = dict(verbose=0, callbacks=[Note()])
settings = dict(validation_data=valid, validation_batch_size=2, batch_size=4, shuffle=False, **quietly)
model.evaluate(*valid, batch_size=2, **quietly)
model.fit(*train, epochs=1, **settings)
model.fit(*train, epochs=epochs - 1, **settings)
"""
TAPE = """
import tensorflow as tf
groups = [[each] for each in model.trainable_weights] if options["optimizers"] == 2 else [model.trainable_weights]
optimizers, loss_of = [keras.optimizers.Adam(0.05) for _ in groups], keras.losses.MeanSquaredError()
for optimizer, group in zip(optimizers, groups):
    optimizer.build(group)
    optimizer.iterations.assign(resumed)
@({decorator})
def differentiate(x, y):
    with tf.GradientTape() as tape:
        loss = loss_of(y, model(x))  # input
    return tape.gradient(loss, groups)  # loss
@({decorator})
def predict(x):
    return model(x)  # input
pending = []
def train_batch(x, y):
    note(x, y, True)
    pending.append(differentiate(tf.constant(x), tf.constant(y)))
    if position["part"] == 0:
        for optimizer, total, group in zip(optimizers, tf.nest.map_structure(lambda *g: sum(g), *pending), groups):
            optimizer.apply(total, group)  # update
        pending.clear()
def validate_batch(x, y):
    note(x, y, False)
    predict(tf.constant(x))
def validate():
    for x, y in zip(valid_x, valid_y):
        validate_batch(x, y)
validate()
for epoch in range(epochs):
    for x, y in zip(train_x, train_y):
        train_batch(x, y)
    validate()
"""


@dataclass(frozen=True)
class Job:
    framework: str
    source: str
    weight: str = "hidden/kernel"
    is_fit: bool = False  # It has one optimizer, which is handed every batch's gradients and adds them up itself.


JOBS = {
    "torch": Job("torch", RECORD + TORCH + END, "hidden.weight"),
    "keras-fit": Job("tensorflow", RECORD + KERAS_MODEL + FIT + END, is_fit=True),
    "keras-torch": Job("keras-torch", RECORD + KERAS_MODEL + FIT + END, is_fit=True),
    "tf-eager": Job("tensorflow", RECORD + KERAS_MODEL + TAPE.format(decorator="lambda f: f") + END),
    "tf-function": Job("tensorflow", RECORD + KERAS_MODEL + TAPE.format(decorator="tf.function") + END),
}
