"""Jobs that go wrong without a NaN: `spiking_jobs.py JOB`."""

import sys

import keras
import numpy as np
from keras import layers
from whole_job_pieces import cross_entropy, language_model, random, sentences


def corrupt_example():
    x = random.normal(size=(32 * 150, 8)).astype("float32")
    y = np.tanh(x @ random.normal(size=(8, 1))).astype("float32")
    x[32 * 120 + 5] *= 1000
    model = keras.Sequential([keras.Input((8,)), layers.Dense(32, activation="relu"), layers.Dense(1)])
    model.compile("adam", "mse")
    model.fit(x, y, batch_size=32, shuffle=False, verbose=0)


def rising_rate():
    tokens = sentences(8 * 190, 9)
    model = language_model(8)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(1e-3, 1, 1.05)), cross_entropy)
    model.fit(tokens[:, :-1], tokens[:, 1:], batch_size=8, verbose=0)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
