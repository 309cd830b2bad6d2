"""Programs whose NaN takes no plain way to an update, and some that only look so: `outcomes.py CASE [ARGUMENTS]`."""

import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from ways import COMPILE_OPTIONS, WRAPS

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.uniform(1, 2, size=(9, 8, 4)).astype("float32")
y = rng.normal(size=(9, 8, 1)).astype("float32")


class Root(layers.Layer):
    def call(self, x):
        return ops.sqrt(x)  # origin


class Tracking(layers.Layer):
    def build(self, shape):
        self.level = self.add_weight((), "zeros", trainable=False, name="level")

    def call(self, x):
        centred = x - self.level
        self.level.assign(ops.log(ops.min(x)))  # origin
        return centred


def network(*first, units=1):
    return keras.Sequential([keras.Input((4,)), *first, layers.Dense(units, name="head")], name="net")


def rooted(step=5, units=1):
    x[step, 3, 0] = -1
    return network(Root(), units=units)


def gradients_of(model, rows, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(rows, training=True) - targets) ** 2)
    return tape.gradient(loss, model.trainable_weights)


def train(model, way="eager", after=lambda step: None):
    optimizer = keras.optimizers.SGD(0.01)
    update = WRAPS[way](lambda *batch: optimizer.apply(gradients_of(model, *batch), model.trainable_weights))
    for step in range(len(x)):
        update(tf.constant(x[step]), tf.constant(y[step]))
        after(step)


def a_buffer_in_call(way):
    x[5, 3, 0] = -1
    train(network(Tracking(name="tracking")), way)


def statistics_after_training():
    model = network(layers.BatchNormalization(name="norm"))
    train(model)
    model(x[0] * 1e30, training=True)  # origin


def an_average_in_a_function():
    model, average = network(), tf.Variable(tf.zeros((4, 1)), trainable=False, name="average")

    @tf.function
    def follow(count):
        average.assign_add((model.weights[0] - average) / count)  # origin

    train(model, after=lambda step: follow(tf.constant(5.0 - step)))


def saved_and_mended(way):
    model = network(layers.BatchNormalization(name="norm"))
    train(model)
    variance = model.layers[0].moving_variance
    variance.assign(variance * np.nan)  # origin
    if way == "keras":
        model.save_weights("net.weights.h5")
    else:
        tf.train.CheckpointManager(tf.train.Checkpoint(model=model), "checkpoints", 1).save()
    variance.assign(np.ones(4))


def by_hand(way):
    model, _optimizer = rooted(), keras.optimizers.SGD()

    def apply(gradients):
        for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
            weight.assign_sub(0.01 * gradient)

    inner = tf.function(apply) if way == "split" else apply
    update = WRAPS.get(way, WRAPS["eager"])(lambda *batch: inner(gradients_of(model, *batch)))
    for batch in zip(x, y, strict=True):
        update(*batch)


def sharpness_aware():
    model, optimizer = rooted(), keras.optimizers.SGD()
    for batch in zip(x, y, strict=True):
        offset = 0.01 * gradients_of(model, abs(batch[0]), batch[1])[0]
        model.weights[0].assign_add(offset)
        gradients = gradients_of(model, *batch)
        model.weights[0].assign_sub(offset)
        optimizer.apply(gradients, model.trainable_weights)


def three_steps_a_call(way):
    model, optimizer = rooted(step=4), keras.optimizers.Adam(0.01)

    @WRAPS[way]
    def update(rows, targets):
        for batch in zip(tf.unstack(rows), tf.unstack(targets), strict=True):
            optimizer.apply(gradients_of(model, *batch), model.trainable_weights)

    for step in (0, 3, 6):
        update(x[step : step + 3], y[step : step + 3])


def a_negative_variance(way):
    model = network(layers.BatchNormalization(name="norm"))
    model.layers[0].moving_variance.assign([1, -1, 1, 1])
    model.compile(None, **COMPILE_OPTIONS[way])
    model.predict(x[0], verbose=0)
    print("after predict", file=sys.stderr)


def an_eager_call():
    model = rooted(step=2)
    for rows in x:
        model(rows).numpy()


def a_sampler(way):
    model = rooted(units=4)

    @WRAPS[way]
    def sample(rows):
        token = tf.zeros(8, tf.int64)
        for _ in tf.range(3):
            if tf.reduce_sum(token) >= 0:
                token = tf.argmax(model(rows + tf.one_hot(token, 4) / 2), 1)
        return token

    for rows in x:
        sample(rows)


def a_cleaned_output(way):
    model = rooted(units=4)

    @WRAPS[way]
    def classify(rows):
        scores = model(rows)
        return tf.argmax(tf.where(tf.math.is_nan(scores), 0.0, scores), 1)

    for rows in x:
        classify(rows)


globals()[sys.argv[1]](*sys.argv[2:])
