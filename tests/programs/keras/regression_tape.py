"""The model of `regression.py`, trained eagerly under TensorFlow's `GradientTape`."""

import tensorflow as tf
from regression import losses, model, optimizer, print_result, steps, x, y


def train(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x) - y))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


def run_steps(train):
    for step in range(steps):
        losses.append(float(train(tf.constant(x[step % 6]), tf.constant(y[step % 6]))))


if __name__ == "__main__":
    run_steps(train)
    print_result()
