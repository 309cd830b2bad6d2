"""The classifier of `support/compared_jobs.py`, in Keras on any backend."""

import argparse

import keras
import numpy as np
from keras import layers, ops

SHIFTS = {
    "plain": lambda x: x * 3 + x * 0.7,
    "reordered": lambda x: x * 3.7,
    "cancelling": lambda x: (x + 300) * 1.1 - 330,
}

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--eps", type=float, default=1e-5)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--weight-decay", type=float, default=0.0)
parser.add_argument("--shift", choices=SHIFTS, default="plain")
parser.add_argument("--gelu", action="store_true")
parser.add_argument("--bfloat16", action="store_true")
parser.add_argument("--detach", action="store_true", help="cut the gradient after the activation")
parser.add_argument("--other-mask", action="store_true", help="draw another dropout mask")
parser.add_argument("--reshuffle", action="store_true", help="shuffle the data at step 2")
parser.add_argument("--lose-state", action="store_true", help="start the optimizer afresh at step 2")
parser.add_argument("--loop", choices=["train_on_batch", "tape", "fit"], default="train_on_batch")
parser.add_argument("--rnn", action="store_true")
parser.add_argument("--steps-per-execution", type=int, default=1)
options = parser.parse_args()

rng = np.random.default_rng(0)
x, y = rng.normal(size=(64, 12)).astype("float32"), rng.integers(4, size=64).astype("int32")
order = np.arange(64)


class Shift(layers.Layer):
    def call(self, x):
        return SHIFTS[options.shift](x)


def make_optimizer():
    return keras.optimizers.AdamW(1e-2, weight_decay=options.weight_decay)


def train_under_tape(x, y):
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = model.loss(y, model(x))
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


if options.bfloat16:
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
z = inputs = keras.Input((12,))
if options.rnn:
    z = layers.SimpleRNN(32, name="hidden")(layers.Reshape((3, 4))(z))
else:
    z = layers.Dense(32, name="hidden")(z)
z = layers.LayerNormalization(epsilon=options.eps, name="norm")(z)  # norm, cut
z = layers.Activation("gelu" if options.gelu else "relu", name="act")(z)  # act
if options.detach:
    z = ops.stop_gradient(z)
z = layers.Dropout(options.dropout, name="drop", seed=5 + options.other_mask)(z)
z = Shift(name="shift")(z)  # shift
model = keras.Model(inputs, layers.Dense(4, name="head")(z))
start = np.random.default_rng(options.seed)
model.set_weights([start.normal(size=each.shape) / 4 if each.ndim > 1 else each for each in model.get_weights()])
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(make_optimizer(), cross_entropy, steps_per_execution=options.steps_per_execution)

if options.loop == "fit":
    model.fit(x[:24], y[:24], 8, epochs=3, validation_data=(x[24:32], y[24:32]), shuffle=False, verbose=0)
else:
    for step in range(8):
        if step == 2 and options.reshuffle:
            order = rng.permutation(64)
        if step == 2 and options.lose_state:
            model.compile(make_optimizer(), model.loss)
        rows = order[8 * step : 8 * step + 8]
        if options.loop == "tape":
            train_under_tape(x[rows], y[rows])
        else:
            model.train_on_batch(x[rows], y[rows])  # model, update
