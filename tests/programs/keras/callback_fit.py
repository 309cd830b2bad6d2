"""A fit whose callback runs after every batch and after each epoch of three. Then one whose callback runs once."""

import keras
import numpy as np


class Report(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        print("batch", batch)

    def on_epoch_end(self, epoch, logs):
        print("epoch", epoch)


class Greet(keras.callbacks.Callback):
    def on_train_begin(self, logs):
        print("hello")


model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.ones((6, 2)), np.ones(6), batch_size=2, epochs=2, verbose=0, callbacks=[Report()])
model.fit(np.ones((6, 2)), np.ones(6), batch_size=2, epochs=2, verbose=0, callbacks=[Greet()])
