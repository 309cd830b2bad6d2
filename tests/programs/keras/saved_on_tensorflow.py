"""Faults that are saved, restored or skipped: `saved_on_tensorflow.py CASE` prints its results as JSON."""

import json
import sys
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from kinked import Faults, data, network, spoiled, state_of

import tb_debugger_plugin as tbdbg


class Net(tf.Module):
    """The kin of `kinked.network` without Keras, with a generator of its own and a running mean."""

    def __init__(self, seed=0):
        self.noise = tf.random.Generator.from_seed(seed)
        self.kernels = [tf.Variable(self.noise.normal(shape)) for shape in ([4, 8], [8, 1])]
        self.gain = tf.Variable(1.0)
        self.mean = tf.Variable(tf.zeros(8), trainable=False)

    def __call__(self, x):
        hidden = (tf.tanh(x) + tf.sqrt(tf.square(self.gain * (x[:, :1] - 77))) / 77) @ self.kernels[0]
        self.mean.assign(0.5 * self.mean + 0.5 * tf.reduce_mean(hidden, 0))
        hidden += self.noise.normal(tf.shape(hidden)) * tf.random.get_global_generator().normal([8])
        return (hidden - self.mean) @ self.kernels[1]


WRAPS = {"eager": lambda step: step, "graph": tf.function}
LOOPS = {f"{kind.__name__} {way}": (kind, wrap) for kind in (Net, network) for way, wrap in WRAPS.items()}


def loop(model, optimizer, x, y, wrap=WRAPS["eager"]):
    options = {"training": True} if isinstance(model, keras.Model) else {}

    @wrap
    def step(rows, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(rows, **options) - targets))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return [float(step(tf.constant(x[at : at + 8]), tf.constant(y[at : at + 8]))) for at in range(0, len(x), 8)]


def fit(model, optimizer, x, y, loss="mse", **options):
    model.compile(optimizer, loss, **options)
    model.fit(x, y, batch_size=8, shuffle=False, verbose=0)


def save_loops():
    def train(kind, wrap):
        tf.random.get_global_generator().reset_from_seed(1)
        return loop(kind(), keras.optimizers.SGD(0.01, momentum=0.9), *spoiled(27), wrap)

    faults = Faults()
    for name, way in LOOPS.items():
        losses = train(*way)
        faults.catch(name, train, *way)
        faults[name]["loss"] = losses[3]
    return faults


def restore_loops():
    results = {}
    for name, (kind, _) in LOOPS.items():
        model = kind(seed=5)
        optimizer = keras.optimizers.SGD(0.5, momentum=0.9)
        batch = tbdbg.load(f"stops/{name}").restore(model, optimizer)
        output = model(batch["loaded.0"]) if kind is Net else model(batch["input"], training=True)
        loss = tf.reduce_mean(tf.square(output - batch["loaded.1"]))
        results[name] = float(loss), int(optimizer.iterations), float(optimizer.learning_rate)
    return results


def misfits():
    """Return why each of several models is refused, and then restore two that fit."""

    def pair(width=8, name=None):
        return keras.Sequential([keras.Input((4,)), layers.Dense(width), layers.Dense(1)], name=name)

    class Both(keras.Model):
        def __init__(self):
            super().__init__()
            self.left = pair(name="left")
            self.right = pair(name="right")

        def call(self, x):
            return self.left(x) * self.right(x)

    def refusal(model, *rest, **options):
        before = [each.numpy().tolist() for each in model.variables]
        try:
            stop.restore(model, *rest, **options)
        except ValueError as error:
            assert before == [each.numpy().tolist() for each in model.variables]
            return str(error)

    scaler = keras.optimizers.LossScaleOptimizer
    x, y = data()
    x[11] = np.nan
    both = Both()
    both.compile(scaler(keras.optimizers.Adam(0.02), initial_scale=8.0), "mse")
    stop = Faults().catch("both", lambda: both.fit(x, y, batch_size=8, shuffle=False, verbose=0))
    built = Both()
    noisy = Both()
    noisy.dropout = layers.Dropout(0.5)
    refusals = [
        refusal(pair(9)),
        refusal(pair()),
        refusal(pair(), prefix="middle"),
        refusal(keras.Sequential([layers.Dense(1)])),
        refusal(noisy),
        refusal(built, keras.optimizers.SGD()),
        refusal(built, scaler(keras.optimizers.SGD())),
        refusal(Net()),
    ]
    stop.restore(right := pair(), prefix="right")
    assert all(np.array_equal(*each) for each in zip(right.get_weights(), both.right.get_weights(), strict=True))
    stop.restore(built, optimizer := scaler(keras.optimizers.Adam()))
    assert np.isclose(optimizer.learning_rate, 0.02) and optimizer.dynamic_scale.numpy() == 8
    assert int(optimizer.inner_optimizer.iterations) == 1
    return refusals


def bad_updates():
    """Return, for each way, the state ahead of an update that overflows and the state that its stop restores."""

    def before_and_restored(way):
        def spoil(batch, logs):
            if batch == 2:
                model.optimizer.learning_rate = 3e38
                states.append(state_of(model, model.optimizer))

        states = []
        model = network()
        model.compile(
            keras.optimizers.SGD(momentum=0.9), lambda y, out: 100 * (y - out) ** 2, run_eagerly=way == "eager"
        )
        spoiler = keras.callbacks.LambdaCallback(on_train_batch_begin=spoil)
        stop = Faults().catch(way, lambda: model.fit(*data(), batch_size=8, verbose=0, callbacks=[spoiler]))
        assert stop.report["weights_changed"]
        stop.restore(fresh := network(1), optimizer := keras.optimizers.SGD(momentum=0.9))
        return states[0], state_of(fresh, optimizer)

    return [before_and_restored(way) for way in ("graph", "eager")]


def a_bad_batch_in_every_way():
    """Return the state after each way of training on a batch with a NaN, and last after training without it."""

    def trained(way, x, y):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.BatchNormalization(), layers.Dense(1)])
        way(model, optimizer := keras.optimizers.SGD(0.05, momentum=0.9), x, y)
        return np.concatenate([np.ravel(each) for each in (*model.weights, *optimizer.momentums)]).tolist()

    x, y = data(40)
    x[11, 1] = np.nan
    options = {}, {"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 3}
    ways = [*(partial(fit, **each) for each in options), loop, partial(loop, wrap=tf.function)]
    try:
        states = [trained(way, x, y) for way in ways]
        return [*states, trained(loop, np.delete(x, range(8, 16), 0), np.delete(y, range(8, 16), 0))]
    except Exception:
        print("swallowed")
    finally:
        print("finally")


def a_guilty_example():
    fit(network(), "sgd", *spoiled(27))


def a_label_out_of_range():
    labels = np.zeros(44, int)
    labels[37] = 5
    model = keras.Sequential([keras.Input((4,)), layers.Dense(2, "softmax", name="head")], name="net")
    fit(model, "sgd", data()[0], labels, "sparse_categorical_crossentropy")


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
