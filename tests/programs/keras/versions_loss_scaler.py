"""Every batch overflows float16 at first, so the loss scaler skips some updates, as it does in any healthy run."""

import keras
import numpy as np

keras.mixed_precision.set_global_policy("mixed_float16")
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
model.compile(keras.optimizers.SGD(1e-4), "mse")
model.fit(np.full((16, 2), 4.0), np.zeros(16), batch_size=1, verbose=0)
print(np.isfinite(model.get_weights()[0]).all())
