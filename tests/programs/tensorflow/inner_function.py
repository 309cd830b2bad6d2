"""A step whose loss is a tf.function, and is NaN in step 3: `inner_function.py eager|graph`."""

import sys

import keras
import tensorflow as tf
from ways import WRAPS

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, name="d")])
optimizer = keras.optimizers.Adam()


@tf.function
def loss_of(x, floor):
    shifted = tf.square(model(x)) + floor
    return tf.reduce_mean(tf.math.log(shifted))


@WRAPS[sys.argv[1]]
def train(x, floor):
    with tf.GradientTape() as tape:
        loss = loss_of(x, floor)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


for floor in (1.0, 2.0, 3.0, -99.0):
    train(tf.ones((4, 2)), tf.constant(floor))
