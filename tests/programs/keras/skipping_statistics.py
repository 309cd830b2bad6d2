"""Two of five batches give a NaN. It prints whether the moving statistics and the metrics have stayed finite."""

import json

import keras
import numpy as np

layers = [keras.layers.Lambda(keras.ops.sqrt), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((2,)), *layers])
x = np.arange(40.0).reshape(20, 2)
x[[4, 12]] = -1
model.compile("adam", "mse")
history = model.fit(x, np.ones((20, 1)), 4, shuffle=False, verbose=0).history
print(json.dumps(all(np.isfinite(each).all() for each in [*model.get_weights(), history["loss"]])))
