"""Jobs of many kinds with nothing wrong in them, in which the debugger must find nothing: `healthy_jobs.py JOB`."""

import sys

import keras
import numpy as np
from keras import layers
from whole_job_pieces import LENGTH, cross_entropy, language_model, pictures, random, sentences


def convnet_memorising():
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(8, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.2),
            layers.Dense(4),
        ]
    )
    model.compile(keras.optimizers.Adam(5e-3), cross_entropy)
    model.fit(*pictures(402, 8), batch_size=16, epochs=int(10 * LENGTH), validation_split=0.2, verbose=0)


def lstm_forecast():
    times = np.arange(1613)
    series = (np.sin(times / 5) + 0.5 * np.sin(times / 17) + 0.05 * random.normal(size=len(times))).astype("float32")
    windows = np.lib.stride_tricks.sliding_window_view(series, 13).copy()
    model = keras.Sequential([keras.Input((12, 1)), layers.LSTM(16), layers.Dense(1)])
    model.compile(keras.optimizers.RMSprop(3e-3, clipnorm=1.0), "mse")
    model.fit(windows[:, :-1, None], windows[:, -1:], batch_size=16, epochs=int(2 * LENGTH), shuffle=False, verbose=0)


def mobilenet():
    whole = keras.applications.MobileNet((32, 32, 3), alpha=0.25, include_top=False, weights=None)
    # Its first three blocks are enough, and are much quicker to compile than all thirteen.
    features = layers.GlobalAveragePooling2D()(whole.get_layer("conv_pw_3_relu").output)
    model = keras.Model(whole.input, layers.Dense(4)(features))
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), cross_entropy)
    model.fit(*pictures(240, 32, 3), batch_size=8, epochs=int(4 * LENGTH), verbose=0)


def transformer():
    tokens = sentences(int(1200 * LENGTH), 9)
    model = language_model(8)
    model.compile(keras.optimizers.AdamW(1e-2), cross_entropy)
    model.fit(tokens[:, :-1], tokens[:, 1:], batch_size=8, verbose=0)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
