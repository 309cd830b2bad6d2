"""The proof for TensorFlow: a hand-written update in a graph."""

from typing import Any

import tensorflow as tf

weight = tf.Variable(1.0)


def step(x: Any) -> None:
    with tf.GradientTape() as tape:
        logarithm = tf.math.log(weight * x)  # origin
        loss = logarithm * weight
    weight.assign_sub(0.01 * tape.gradient(loss, weight))


compiled = tf.function(step)
for x in (1.0, 1.0, -1.0, 1.0):
    compiled(tf.constant(x))
assert 0.9 < float(weight) < 1
