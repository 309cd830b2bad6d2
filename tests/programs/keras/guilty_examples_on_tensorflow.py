"""Faults whose example is hard to place: `guilty_examples_on_tensorflow.py CASE` prints their reports as JSON."""

import json
import sys

import keras
import numpy as np
import tensorflow as tf
from cpu_devices import two_cpus
from keras import layers, ops
from kinked import Faults, Kink, data, network, spoiled

WRAPS = {"eager": lambda step: step, "graph": tf.function, "xla": tf.function(jit_compile=True)}
faults = Faults()


def unknown_indices():
    def fit(*given, **options):
        model = network()
        model.compile("sgd", "mse")
        model.fit(*given, verbose=0, shuffle=False, **options)

    x, y = spoiled(29)
    faults.catch("dataset", lambda: fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(8)))
    faults.catch("generator", fit, ((x[at : at + 8], y[at : at + 8]) for at in range(0, 40, 8)))
    x[40] = x[29]
    y[40] = y[29]
    faults.catch("twice", fit, x, y, batch_size=8)


def replicas():
    with tf.distribute.MirroredStrategy(two_cpus()).scope():
        model = keras.Sequential([keras.Input((4,)), Kink(), layers.Dense(1)])
        model.compile("sgd", "mse")
    faults.catch("mirrored", lambda: model.fit(*spoiled(29), batch_size=8, shuffle=False, verbose=0))


def hidden_rows_and_passes():
    def summed(wrap):
        @wrap
        def step(rows):
            with tf.GradientTape() as tape:
                loss = tf.math.log(70 - tf.reduce_max(rows @ weight))
            weight.assign_sub(1e-3 * tape.gradient(loss, weight))

        weight = tf.Variable(tf.ones([4, 8]))
        everything = tf.constant(x)
        for start in range(0, 48, 8):
            step(everything[start : start + 8])

    def accumulate(wrap):
        @wrap
        def gradients(rows, targets):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(rows, training=True) - targets))
            return tape.gradient(loss, model.trainable_weights)

        model = network()
        optimizer = keras.optimizers.SGD()
        batches = iter(tf.data.Dataset.from_tensor_slices((x, y)).batch(8))
        for _ in range(2):
            parts = [gradients(*next(batches)) for _ in range(3)]
            optimizer.apply([tf.add_n(each) for each in zip(*parts, strict=True)], model.trainable_weights)

    def from_iterator():
        @tf.function
        def step(batches):
            rows, targets = next(batches)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(rows, training=True) - targets))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        model = network()
        optimizer = keras.optimizers.SGD()
        batches = iter(tf.data.Dataset.from_tensor_slices((x, y)).batch(8))
        for _ in range(6):
            step(batches)

    x, y = spoiled(37, count=48)
    for way in ("eager", "graph"):
        faults.catch(f"{way} sum", summed, WRAPS[way])
        faults.catch(f"{way} passes", accumulate, WRAPS[way])
    faults.catch("iterator", from_iterator)


def recent_steps():
    """Add to each report, as `own`, the loss, gradient norm and learning rate that the program computed."""

    def train(wrap, make_optimizer, own):
        @wrap
        def step(rows, targets):
            with tf.GradientTape() as tape:
                parts = zip(tf.split(rows, 1), tf.split(targets, 1))  # noqa: B905
                loss = sum(tf.reduce_mean(tf.square(model(a, training=True) - b)) for a, b in parts)
                scaled = optimizer.scale_loss(loss)
            gradients = tape.gradient(scaled, model.trainable_weights)
            rate = optimizer.learning_rate * 1
            optimizer.apply(gradients, model.trainable_weights)
            return loss, tf.linalg.global_norm(gradients) * loss / scaled, rate

        optimizer = make_optimizer()
        model = network()
        for start in range(0, 40, 8):
            own.append(list(map(float, step(tf.constant(x[start : start + 8]), tf.constant(y[start : start + 8])))))

    def plain():
        return keras.optimizers.Adam(0.01)

    def scaled():
        decay = keras.optimizers.schedules.CosineDecay(0.1, 10)
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(decay), 4.0, 2)

    x, y = data()
    x[35] = np.nan
    for make_optimizer in (plain, scaled):
        for way, wrap in WRAPS.items():
            name = f"{make_optimizer.__name__} {way}"
            own = []
            faults.catch(name, train, wrap, make_optimizer, own)
            faults[name]["own"] = own


def errors_in_graphs():
    def fit(tokens, labels, **options):
        inner = layers.Embedding(20, 6, name="words"), layers.Dropout(0.5, name="drop"), layers.Flatten()
        model = keras.Sequential([keras.Input((5,), dtype="int32"), *inner, layers.Dense(3, name="head")], name="net")
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
        model.fit(tokens, labels, batch_size=8, shuffle=False, verbose=0)

    rng = np.random.default_rng(0)
    tokens = rng.integers(20, size=(44, 5))
    labels = rng.integers(3, size=44)
    bad_labels = labels.copy()
    bad_labels[42] = 7
    bad_tokens = tokens.copy()
    bad_tokens[42, 1] = 99
    stop = faults.catch("label", fit, tokens, bad_labels, break_on="exception")
    flat = stop.tensors["net/drop"].reshape(4, -1)
    logits = flat @ stop.tensors["net/head/kernel"] + stop.tensors["net/head/bias"]
    assert np.allclose(logits, stop.tensors["origin.input0"], atol=1e-6)
    faults.catch("many", fit, tokens, bad_labels, steps_per_execution=4, break_on="exception")
    faults.catch("token", fit, bad_tokens, labels, break_on="nonfinite,exception")
    faults.catch("eager", fit, tokens, bad_labels, run_eagerly=True, break_on="exception")

    class Fold(layers.Layer):
        def call(self, x):
            return ops.reshape(ops.reshape(x, (8, 4)), ops.shape(x))  # folds

    inner = layers.Dense(4, name="first"), Fold(name="fold"), layers.Dense(1, name="last")
    model = keras.Sequential([keras.Input((4,)), *inner], name="net")
    model.compile("sgd", "mse")
    faults.catch("shape", lambda: model.fit(*data(), batch_size=8, verbose=0), break_on="exception")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print(json.dumps(faults))
