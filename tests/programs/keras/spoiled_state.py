"""A job that spoils a random weight or buffer, by a random route at a random step: `spoiled_state.py SEED [healthy]`.

It runs on any backend, and prints what it did. All of its models are locals of `main`, and are freed ahead of the exit.
"""

import gc
import random
import sys

import keras
import numpy as np
from keras import layers, ops

IS_TENSORFLOW = keras.backend.backend() == "tensorflow"
if IS_TENSORFLOW:
    import tensorflow as tf

STEPS = 7
data = np.random.default_rng(0)
tokens, targets = data.integers(4, size=(STEPS, 4)), data.normal(size=(STEPS, 4, 1)).astype("float32")


class Masked(layers.Layer):
    def build(self, shape):
        self.mask = self.add_weight((3,), lambda *_, **__: ops.array([0, 0, -np.inf]), trainable=False, name="mask")

    def call(self, x):
        return ops.softmax(x + self.mask)


def fit(model, before_step, **options):
    class Hook(keras.callbacks.Callback):
        def on_train_batch_begin(self, step, logs):
            assert self.model is model  # On JAX, asking for it gives the variables their values back.
            before_step(step)

    model.compile(model.optimizer, "mse", **options)
    model.fit(tokens.reshape(-1), targets.reshape(-1, 1), 4, verbose=0, callbacks=[Hook()])


def on_batches(model, before_step):
    for step in range(STEPS):
        before_step(step)
        model.train_on_batch(tokens[step], targets[step])


def with_tape(model, before_step, wrap=lambda step: step, by_hand=False):
    @wrap
    def train(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        gradients = tape.gradient(loss, model.trainable_weights)
        if not by_hand:
            model.optimizer.apply(gradients, model.trainable_weights)
            return
        for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
            weight.assign_sub(0.1 * tf.convert_to_tensor(gradient))

    for step in range(STEPS):
        before_step(step)
        train(tf.constant(tokens[step]), tf.constant(targets[step]))


STYLES = {"fit": fit, "on_batches": on_batches}
ROUTES = {
    "assign": lambda variable, delta: variable.assign(variable.numpy() + delta),
    "assign_add": lambda variable, delta: variable.assign_add(delta),
    "computed": lambda variable, delta: variable.assign(ops.add(variable, delta)),
}
if IS_TENSORFLOW:
    STYLES |= {
        "eager_tape": with_tape,
        "compiled_tape": lambda *args: with_tape(*args, tf.function),
        "by_hand": lambda *args: with_tape(*args, by_hand=True),
        "compiled_by_hand": lambda *args: with_tape(*args, tf.function, by_hand=True),
    }
    ROUTES["compiled"] = lambda variable, delta: tf.function(lambda: variable.assign_add(delta), autograph=False)()


def main(seed, is_healthy):
    pick = random.Random(seed).choice
    keras.utils.set_random_seed(seed)
    inner = layers.Embedding(5, 3), layers.BatchNormalization(), layers.Dense(3, trainable=False), Masked()
    model = keras.Sequential([keras.Input((), dtype="int32"), *inner, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1, use_ema=True), "mse")
    model.optimizer.build(model.trainable_weights)
    clone = keras.models.clone_model(model)
    groups = {
        "model": [each for each in model.weights if each.name != "mask"],
        "unused_row": inner[0].weights,
        "statistics": inner[1].non_trainable_weights,
        "clone": [each for each in clone.weights if each.name != "mask"],
        "average": [each for each in model.optimizer.variables if "average" in each.name],
        "loose": [keras.Variable(np.ones(2, "float32"), trainable=False)],
    }
    if IS_TENSORFLOW:
        module = tf.Module()
        module.total, module.best = tf.Variable(tf.ones(2), trainable=False), tf.Variable(np.inf)
        module.latest = tf.Variable([np.nan] * 2)  # It is a placeholder.
        groups |= {"module": [module.total], "bare": [tf.Variable(tf.ones(2))]}
    style, route, group = pick(list(STYLES)), pick(list(ROUTES)), pick(list(groups))
    variable, at = pick(groups[group]), pick([*range(1, STEPS), STEPS, STEPS])
    delta = np.zeros(tuple(variable.shape), "float32")
    delta.flat[-1] = 0.5 if is_healthy else pick([np.nan, np.inf])
    print(style, route, group, variable.name, at, delta.flat[-1], flush=True)

    def before_step(step):
        if step == at:
            ROUTES[route](variable, delta)

    STYLES[style](model, before_step)
    before_step(STEPS)


main(int(sys.argv[1]), "healthy" in sys.argv)
gc.collect()
