"""Five updates of one layer, with numbers that are exact in binary."""

import keras
import numpy as np

layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="fc")
model = keras.Sequential([keras.Input([2]), layer])
model.compile(keras.optimizers.SGD(0.125), "mse")
model.fit(np.ones((20, 2)), np.zeros((20, 1)), batch_size=4, verbose=0)
