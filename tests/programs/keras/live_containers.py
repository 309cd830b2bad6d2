"""Nested layers with a position embedding, which train without end at a rate of 0."""

import keras
import numpy as np
from keras import layers, ops


class PatchAttention(layers.Layer):
    def __init__(self):
        super().__init__(name="gate")
        self.conv = layers.Conv2D(6, 1)
        self.position = layers.Embedding(7, 6, name="position")

    def call(self, x):
        return ops.sigmoid(self.conv(x)) + self.position(ops.arange(7))


block = keras.Sequential([layers.Conv2D(6, 1), layers.ReLU(name="relu")], name="block")
model = keras.Sequential([keras.Input((5, 7, 2)), block, PatchAttention()], name="net")
model.compile(keras.optimizers.SGD(0.0), "mse")
images = np.random.rand(3, 5, 7, 2)
while True:
    model.train_on_batch(images, np.zeros((3, 5, 7, 6)))
