"""A small convnet with one silent bug, or with something that only looks like one: `health_convnet.py CASE WAY`."""

import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from ways import WRAPS


def cross_entropy(y, out):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, out))  # loss


def train(way, bias=0, last=None, training=True, criterion=cross_entropy):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((6, 6, 1))
    x = layers.Conv2D(6, 3, bias_initializer=keras.initializers.Constant(bias), name="conv")(inputs)  # conv
    x = layers.Flatten()(layers.ReLU()(layers.MaxPooling2D()(x)))
    model = keras.Model(inputs, layers.Dense(3, last)(layers.Dropout(0.1)(x)))
    optimizer = keras.optimizers.Adam(1e-3)

    @WRAPS[way]
    def step(x):
        with tf.GradientTape() as tape:
            out = model(x, training=training)  # call
            loss = criterion(tf.argmax(x[:, 0, :3, 0], 1), out)  # criterion
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for _ in range(20):
        step(tf.constant(np.random.normal(size=(16, 6, 6, 1)), "float32"))


CASES = {
    "dead_after_pooling": {"bias": -20},
    "softmax": {"last": "softmax"},
    "from_logits": {"last": "softmax", "criterion": keras.losses.SparseCategoricalCrossentropy(from_logits=True)},
    "no_training_flag": {"training": None},
    "probabilities_as_such": {"last": "softmax", "criterion": keras.losses.SparseCategoricalCrossentropy()},
}

if __name__ == "__main__":
    train(sys.argv[2], **CASES[sys.argv[1]])
