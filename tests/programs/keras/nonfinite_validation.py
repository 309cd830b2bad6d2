"""A fit whose validation loss divides by 0, on any backend: `nonfinite_validation.py [OPTION[=NUMBER]]`."""

import sys

import keras
import numpy as np
from keras import layers, ops


def relative(target, prediction):
    return ops.mean(ops.abs(prediction - target) / ops.abs(target), axis=-1)  # origin


keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(80, 4)).astype("float32")
y = rng.normal(size=(80, 1)).astype("float32")
y[[60, 79]] = 0
model = keras.Sequential([keras.Input((4,)), layers.Dense(8, "tanh"), layers.Dense(1)])
options = (each.partition("=") for each in sys.argv[1:])
model.compile("adam", relative, **{name: int(number) if number else True for name, _, number in options})
model.fit(x, y, batch_size=8, epochs=2, validation_split=0.4, shuffle=False, verbose=0)
