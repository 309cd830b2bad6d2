"""Twelve steps of an MLP, healthy or with the fault that one of Health's rules finds: `health_mlp.py CASE WAY`."""

import sys

import keras
import tensorflow as tf
from keras import layers
from ways import WRAPS


def train(
    way,
    depth=1,
    between="tanh",
    activation="relu",
    cut=lambda x: x,
    gain=1,
    bias=0,
    untrained=0,
    target_shape=(32, 1),
    tag=lambda at: 0,
    is_frozen=False,
):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((8,))
    biases = keras.initializers.Constant(bias)
    x = layers.Dense(16, activation, bias_initializer=biases, name="first")(inputs)  # first
    x = layers.Lambda(cut)(x)
    for _ in range(depth):
        x = layers.Dense(16, between, kernel_initializer=keras.initializers.VarianceScaling(gain**2 / 3))(x)
    model = keras.Model(inputs, layers.Dense(1)(x))
    if is_frozen:
        model.get_layer("first").trainable = False
    optimizer = keras.optimizers.Adam(1e-4)

    @WRAPS[way]
    def step(x, _):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - tf.reshape(x[:, 0], target_shape)) ** 2)  # loss
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply(gradients[untrained:], model.trainable_weights[untrained:])

    for at in range(12):
        step(tf.random.normal((32, 8)), tag(at))  # call


CASES = {
    "healthy": {},
    "frozen": {"is_frozen": True},
    "traces_in_turn": {"tag": lambda at: at % 6},
    "dead_relu": {"bias": -20},
    "saturated": {"activation": "tanh", "bias": 9},
    "vanishing_gradient": {"depth": 10, "between": "sigmoid"},
    "exploding_gradient": {"depth": 6, "between": None, "gain": 8},
    "no_gradient": {"cut": tf.stop_gradient},
    "never_changes": {"untrained": 2},
    "broadcast_loss": {"target_shape": (32,)},
    "retracing": {"tag": lambda at: at},
}

if __name__ == "__main__":
    train(sys.argv[2], **CASES[sys.argv[1]])
