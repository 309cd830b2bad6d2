"""Three trials, each with a new model: `sweep.py fit|eager_fit|function`. Only `function` needs TensorFlow.

It prints, for each trial but the last, how many of its objects are still alive. The last may be held until another
step begins.
"""

import gc
import json
import sys
import weakref

import keras
import numpy as np
from keras import layers

import tb_debugger_plugin as tbdbg

x = np.ones((8, 3), "float32")
y = np.ones((8, 1), "float32")


def fit(**options):
    inner = layers.Dense(4, name="hidden"), layers.BatchNormalization(), layers.Dropout(0.1)
    model = keras.Sequential([keras.Input((3,)), *inner, layers.Dense(1)])
    model.compile("adam", "mse", **options)
    model.fit(x, y, 4, validation_data=(x, y), verbose=0)
    model.predict(x, verbose=0)
    return [model, *(each.value for each in model.variables + model.optimizer.variables)]


def eager_fit():
    return fit(run_eagerly=True)


def function():
    import tensorflow as tf

    weight = tf.Variable(tf.ones((3, 1)))

    @tf.function
    def train():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tbdbg.watch("hidden", x @ weight + tf.random.normal((8, 1), seed=1)))
        weight.assign_sub(tape.gradient(loss, weight))

    train()
    train()
    return [weight]


def watched(items):
    # TensorFlow frees a variable's memory with its handle.
    return [weakref.ref(getattr(each, "handle", each)) for each in items]


trial = globals()[sys.argv[1]]
trials = [watched(trial()) for _ in range(3)]
for _ in range(3):
    gc.collect()
print(json.dumps([sum(each() is not None for each in references) for references in trials[:-1]]))
