"""A model whose shapes do not fit. The argument is `eager` or `graph`."""

import sys

import keras
import numpy as np


class Mix(keras.layers.Layer):
    def build(self, shape):
        self.w = self.add_weight((4, 2))

    def call(self, x):
        return keras.ops.matmul(x, self.w)  # mix


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.first = keras.layers.Dense(5)
        self.mix = Mix(name="mix")

    def call(self, x):
        return self.mix(self.first(x))


model = Net()
model.compile("sgd", "mse", run_eagerly=sys.argv[1] == "eager")
model.fit(np.ones((8, 3)), np.ones((8, 2)), 4, verbose=0)
