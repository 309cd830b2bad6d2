"""The proof for Keras, on the program's own backend: `fit` with a layer of the user's."""

from typing import Any

import keras
import numpy as np


class Log(keras.Layer):  # type: ignore[misc]
    """The layer at fault."""

    def call(self, x: Any) -> Any:
        return keras.ops.log(x)  # origin


model = keras.Sequential([keras.Input((1,)), Log(), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.array([[2.0], [2.0], [-1.0], [2.0]]), np.ones((4, 1)), batch_size=1, shuffle=False, verbose=0)
assert all(np.isfinite(each).all() for each in model.get_weights())
