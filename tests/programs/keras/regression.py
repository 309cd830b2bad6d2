"""The regression of `support/flavours.py`, trained by `fit` on any backend. Options: steps=N, bad=STEP, optimizer=Adam.

Importing it builds the model and trains nothing.
"""

import json
import sys

import keras
import numpy as np

options = dict(each.split("=") for each in sys.argv[1:])
steps = int(options.get("steps", 6))
rng = np.random.default_rng(0)
x, y = rng.normal(size=(6, 4, 3)).astype("float32"), rng.normal(size=(6, 4, 1)).astype("float32")
first, second = rng.normal(size=(3, 5)).astype("float32") / 8, rng.normal(size=(5, 1)).astype("float32") / 8
if "bad" in options:
    x[int(options["bad"]), 2, 1] = -100
losses = []


class Root(keras.layers.Layer):
    def call(self, x):
        return keras.ops.sqrt(x + 50)  # root


class Log(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        losses.append(float(logs["loss"]))
        self.model.reset_metrics()


inputs = keras.Input((3,))
z = Root(name="root")(inputs)
z = keras.layers.Dense(5, use_bias=False, name="hidden")(z)  # hidden
model = keras.Model(inputs, keras.layers.Dense(1, use_bias=False, name="head")(z * 2))
model.set_weights([first, second])
optimizer = getattr(keras.optimizers, options.get("optimizer", "SGD"))(0.001)


def fit(*callbacks, **compile_options):
    model.compile(optimizer, "mse", **compile_options)
    batches = np.arange(steps) % 6
    data = x[batches].reshape(-1, 3), y[batches].reshape(-1, 1)
    model.fit(*data, 4, shuffle=False, verbose=0, callbacks=[Log(), *callbacks])


def print_result():
    print(json.dumps({"losses": losses[:6], "weight": model.get_weights()[0].tolist()}))


if __name__ == "__main__":
    fit()
    print_result()
