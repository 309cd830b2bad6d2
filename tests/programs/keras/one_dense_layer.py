"""One step of one layer. The arguments are its activation, the loss, and `eager` or `graph`."""

import sys

import keras
import numpy as np

activation, loss, mode = sys.argv[1:]
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, activation, name="out")])
model.compile("sgd", loss, run_eagerly=mode == "eager")
model.fit(np.ones((1, 3)), np.array([[0.0, 1.0]]), verbose=0)
