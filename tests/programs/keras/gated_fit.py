"""A fit with a layer to stop in, on any backend: `gated_fit.py COMPILE_OPTIONS_AS_JSON [rectified]`."""

import json
import sys

import keras
import numpy as np


class Gate(keras.layers.Layer):
    def call(self, x):
        doubled = x * 2.0
        gated = keras.ops.tanh(
            doubled + 1.0,
        )
        return gated


class RectifiedGate(Gate):
    def call(self, x):
        return relu(super().call(x))


if "rectified" in sys.argv:
    relu = keras.layers.ReLU(name="r")
    gate = RectifiedGate(name="gate")
else:
    gate = Gate(name="gate")
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((2,)), gate, keras.layers.Dense(1)])
model.compile("sgd", "mse", **json.loads(sys.argv[1]))
x = np.arange(16, dtype="float32").reshape(8, 2) / 10
history = model.fit(x, x[:, :1], batch_size=2, shuffle=False, verbose=0)
print(round(history.history["loss"][0], 5))
