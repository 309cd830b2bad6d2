"""A fit with a dead layer whose output is too large to be sampled whole, and a short last batch."""

import keras
import numpy as np

dead = keras.layers.Dense(2048, "relu", bias_initializer=keras.initializers.Constant(-20), name="wide")
model = keras.Sequential([keras.Input((4,)), dead, keras.layers.Dense(1)])
model.compile("sgd", "mse", jit_compile=False)
count = 256 * 14 - 9
model.fit(np.random.normal(size=(count, 4)), np.ones((count, 1)), batch_size=256, verbose=0)
