"""Fits on arrays that one example spoils, on any backend. It prints each fault's report as JSON."""

import json

import keras
import numpy as np
from keras import layers, ops
from kinked import Faults, Kink, data, network, spoiled


class Late(layers.Layer):
    """A layer that minds the example only from its fourteenth call on."""

    def build(self, shape):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.calls.assign_add(1.0)
        return ops.log(ops.where(self.calls > 13, 77 - x[:, :1], 1.0))


class Preparing(keras.Model):
    """A model whose training step runs an op on the batch first."""

    def train_step(self, *arguments):
        *state, (x, y) = *arguments[:-1], arguments[-1][:2]
        return super().train_step(*state, (ops.sqrt(76 - x), y))


def two_inputs(pack):
    left = keras.Input((4,), name="left")
    right = keras.Input((4,), name="right")
    return keras.Model(pack(left, right), layers.Dense(1)(layers.Concatenate()([left, Kink()(right)])))


def fit(x, y, model=None, optimizer="sgd", run_eagerly=False, **options):
    model = model or network()
    model.compile(optimizer, "mse", run_eagerly=run_eagerly)
    model.fit(x, y, batch_size=8, verbose=0, **options)


faults = Faults()
x, y = spoiled(29)
faults.catch("split", fit, x.astype("float64"), y[:, 0], validation_split=0.2)
faults.catch("short", fit, *spoiled(42), shuffle=False)
faults.catch("two", fit, *spoiled(17, 21, value=np.nan), shuffle=False)
faults.catch("list", lambda: fit([x[::-1] / 2, x], y, two_inputs(lambda *both: list(both))))
faults.catch("dict", lambda: fit({"left": x / 2, "right": x}, y, two_inputs(lambda a, b: {"left": a, "right": b})))
clean, bad_labels = data()
bad_labels[29] = np.inf
faults.catch("label", fit, clean, bad_labels, run_eagerly=True)
late = keras.Sequential([keras.Input((4,)), Late(), layers.Dense(1)])
faults.catch("late", fit, x, y, late, epochs=4, validation_data=(x[:0:-1] * 0, y[1:]))
rows = keras.Input((4,))
faults.catch("prepared", fit, x, y, Preparing(rows, layers.Dense(1)(rows)))
faults.catch("shuffled", fit, x, y)
faults.catch("passes", lambda: fit(x, y, optimizer=keras.optimizers.SGD(gradient_accumulation_steps=2), shuffle=False))
print(json.dumps(faults))
