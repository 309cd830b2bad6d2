"""Two steps and one validation batch of a model with a regularizer, on any backend. It prints the validation's loss."""

import keras
import numpy as np

x = np.linspace(0, 1, 16, dtype="float32").reshape(8, 2)
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_regularizer=keras.regularizers.L2(1.0))])
model.compile("sgd", "mse")
print(model.fit(x, x[:, :1], 4, validation_data=(x[:4], x[:4, 1:]), verbose=0).history["val_loss"][0])
