"""A model that is built twice, the second time wider. The argument, if there is one, names its layer."""

import sys

import keras
import numpy as np

name = sys.argv[1] if sys.argv[1:] else None
kept = []
for width in (2, 5):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(width, name=name)])
    model.compile("adam", "mse")
    kept.append(model.fit(np.ones((2, 2)), np.ones((2, 1)), 1, verbose=0))
