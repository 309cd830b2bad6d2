"""A `fit` that starts badly, or only seems to: `health_start.py CASE`."""

import sys
import warnings

import keras
import numpy as np
from keras import layers

case = sys.argv[1]
keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
x, y = random.integers(256, size=(48, 48)).astype("float32"), random.integers(10, size=48)
warnings.simplefilter("ignore")


def build(width=64, classes=10):
    start = keras.initializers.RandomNormal(stddev=8) if case == "large_weights" else "glorot_uniform"
    scaling = [] if case == "pixels" else [layers.Rescaling(1 / 255)]
    head = layers.Dense(classes, "softmax", kernel_initializer=start, name="head")  # head
    return keras.Sequential([keras.Input((48,)), *scaling, layers.Dense(width, "relu"), head])


model = build()
if case in ("another_width", "a_new_head"):
    build(**{"width": 32} if case == "another_width" else {"classes": 3}).save_weights("saved.weights.h5")
    model.load_weights("saved.weights.h5", skip_mismatch=True)  # load
if case in ("another_name", "the_same_name"):
    import tensorflow as tf

    path = tf.train.Checkpoint(net=build()).save("saved")
    tf.train.Checkpoint(**{"model" if case == "another_name" else "net": model}).restore(path).expect_partial()  # load
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=16, verbose=0)  # fit
