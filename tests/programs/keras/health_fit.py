"""Twenty steps of `fit` with one fault, named for its rule, or with none: `health_fit.py RULE|healthy`."""

import sys

import keras
import numpy as np

case = sys.argv[1]
keras.utils.set_random_seed(0)
dtype = "bfloat16" if case == "rounded-updates" else "float32"
model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(16, dtype=dtype)])  # rounded-updates
decay_steps = 5 if case == "rate-collapsed" else 20
rate = keras.optimizers.schedules.CosineDecay(1e-5 if dtype == "bfloat16" else 1e-3, decay_steps)  # rate-collapsed
model.compile(keras.optimizers.Adam(rate), "mse")
x = np.random.default_rng(0).normal(size=(160, 16)).astype("float32")
weights = np.full(160, case != "nothing-trained", "float32")
model.fit(x, x, sample_weight=weights, batch_size=8, verbose=0)  # nothing-trained
