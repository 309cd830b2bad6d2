"""Two steps, and then a validation without end whose input is the batch's number."""

import keras
import tensorflow as tf

model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, name="0")])
model.compile("sgd", "mse")
counting = tf.data.Dataset.range(10**9).map(lambda n: (tf.fill((1, 2), tf.cast(n, "float32")), tf.ones((1, 2))))
model.fit(counting.take(2), validation_data=counting, verbose=0)
