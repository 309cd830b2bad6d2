"""A job under `GradientTape`, with validation, accumulation and a resume. `ordinary_record.py` has the options."""

import json

import keras
import tensorflow as tf
from ordinary_record import EPOCHS, first, note, options, position, record, second, train_x, train_y, valid_x, valid_y

maybe_compiled = tf.function if options["compiled"] else lambda function: function


@maybe_compiled
def differentiate(x, y):
    with tf.GradientTape() as tape:
        loss = loss_of(y, model(x))  # input
    return tape.gradient(loss, groups)  # loss


@maybe_compiled
def predict(x):
    return model(x)  # input


def train_batch(x, y):
    note(x, y, model.get_weights(), training=True)  # before training
    pending.append(differentiate(tf.constant(x), tf.constant(y)))
    if position["part"] == 0:
        totals = tf.nest.map_structure(lambda *gradients: sum(gradients), *pending)
        for optimizer, total, group in zip(optimizers, totals, groups, strict=True):
            optimizer.apply(total, group)  # update
        pending.clear()


def validate_batch(x, y):
    note(x, y, model.get_weights(), training=False)  # before evaluation
    predict(tf.constant(x))


def validate():
    for x, y in zip(valid_x, valid_y, strict=True):
        validate_batch(x, y)
        del x  # after evaluation
    del y  # after validation


inputs = keras.Input((3,))
z = keras.layers.Dense(5, use_bias=False, name="hidden")(inputs)
model = keras.Model(inputs, keras.layers.Dense(1, use_bias=False, name="head")(z))
model.set_weights([first, second])
loss_of = keras.losses.MeanSquaredError()
groups = [[each] for each in model.trainable_weights] if options["optimizers"] == 2 else [model.trainable_weights]
optimizers = [keras.optimizers.Adam(0.05) for _ in groups]
for optimizer, group in zip(optimizers, groups, strict=True):
    optimizer.build(group)
    optimizer.iterations.assign(options["resumed"])
pending = []
validate()
for _ in range(EPOCHS):
    for x, y in zip(train_x, train_y, strict=True):
        train_batch(x, y)
        del x  # after training
    validate()
print(json.dumps(record))
