"""Small jobs of plain TensorFlow for the experiments. A line that one should name ends in a comment with its name."""

from functools import partial

import keras
import numpy as np
import tensorflow as tf
from examining import examine_each

ROWS, LENGTH, WORDS, WIDTH = 8, 12, 20, 16
rng = np.random.default_rng(0)


def weight(*shape, trainable=True):
    return tf.Variable(rng.normal(size=shape).astype("float32") / 4, trainable=trainable)


def attention(h, mask):
    scores = tf.matmul(h, h, transpose_b=True) + (mask - 1) * 1e9
    return h + tf.nn.softmax(scores) @ h  # origin of eager_future, compiled_future


def causal(h):
    return tf.nn.dropout(attention(h, np.tril(np.ones((LENGTH, LENGTH), "float32"))), 0.2)


def future(h):
    return attention(h, 1.0)


def recurrent(h):
    states, state = tf.TensorArray(tf.float32, LENGTH), h[:, 0]
    for position in tf.range(LENGTH):
        state = tf.tanh(state + tf.nn.dropout(h[:, position], 0.2))
        states = states.write(position, state)
    return tf.transpose(states.stack(), [1, 0, 2])


def reshaped(h):
    return tf.reshape(tf.transpose(h, [1, 0, 2]), h.shape)  # origin of reshaped


def fused_batch_norm(h):
    h = tf.compat.v1.nn.fused_batch_norm(h[:, None], tf.ones(WIDTH), tf.zeros(WIDTH))[0]
    return h[:, 0]


def train(function, compile_step=lambda step: step, compile_model=lambda model: model):
    """Train a next-token model with a frozen embedding."""
    table, head, optimizer = weight(WORDS, WIDTH, trainable=False), weight(WIDTH, WORDS), keras.optimizers.SGD()
    model = compile_model(lambda ids: function(tf.nn.embedding_lookup(table, ids)) @ head)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(ids[:, 1:], model(ids[:, :-1])))
        optimizer.apply(tape.gradient(loss, [head]), [head])

    compile_step(step)(tf.constant(rng.integers(WORDS, size=(ROWS, LENGTH + 1))))


def gan(compile_step, steps):
    """Train a generator and a critic in turn, with a gradient penalty."""
    dense, drop = keras.layers.Dense, keras.layers.Dropout(0.2)
    maker = keras.Sequential([keras.Input((4,)), dense(WIDTH), keras.layers.BatchNormalization(), dense(6)])
    critic = keras.Sequential([keras.Input((6,)), dense(WIDTH, "tanh"), drop, dense(1)])
    optimizers = keras.optimizers.SGD(), keras.optimizers.SGD()

    def step(real):
        with tf.GradientTape() as tape:
            fake = maker(tf.random.normal((ROWS, 4)), training=True)
            with tf.GradientTape() as inner:
                between = (real + fake) / 2
                inner.watch(between)
                score = critic(between, training=True)
            loss = tf.reduce_mean(critic(fake, training=True) - critic(real, training=True))
            loss += tf.reduce_mean(tf.square(inner.gradient(score, between)))
        optimizers[0].apply(tape.gradient(loss, critic.trainable_weights), critic.trainable_weights)
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(critic(maker(tf.random.normal((ROWS, 4)), training=True), training=True))
        optimizers[1].apply(tape.gradient(loss, maker.trainable_weights), maker.trainable_weights)

    step = compile_step(step)
    for _ in range(steps):
        step(tf.random.normal((ROWS, 6)))
    return [each.numpy().tobytes() for each in (*maker.variables, *critic.variables)]


def drawn_batch():
    first, second, optimizer = weight(4, 5), weight(5, 2), keras.optimizers.SGD()
    with tf.GradientTape() as tape:
        hidden = tf.nn.softmax(tf.random.normal((ROWS, 4)) @ first, axis=0)  # origin of drawn_batch
        loss = tf.reduce_mean((hidden @ second - 1) ** 2)
    optimizer.apply(tape.gradient(loss, [first, second]), [first, second])


def trained_twice(compile_step):
    """Check that a training which is examined at its first update ends as one that is not."""
    ends = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        ends.append(gan(compile_step, steps=2))
    assert ends[0] == ends[1]


examine_each(
    {
        "eager": partial(train, causal),
        "eager_future": partial(train, future),
        "compiled": partial(train, causal, tf.function),
        "compiled_future": partial(train, future, tf.function(jit_compile=True)),
        "compiled_model": partial(train, causal, compile_model=tf.function),
        "loop": partial(train, recurrent, tf.function),
        "reshaped": partial(train, reshaped),
        "fused_batch_norm": partial(train, fused_batch_norm),
        "eager_gan": partial(trained_twice, lambda step: step),
        "compiled_gan": partial(trained_twice, tf.function),
        "drawn_batch": drawn_batch,
    },
    at_update=1,
)
