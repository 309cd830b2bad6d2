"""An eager loop that stops in its fifth step, behind a softmax over the batch."""

import keras
import tensorflow as tf

import tb_debugger_plugin as tbdbg

first, second = keras.layers.Dense(5), keras.layers.Dense(2)
optimizer = keras.optimizers.SGD()
for step in range(7):
    x = tf.random.normal((8, 4))
    with tf.GradientTape() as tape:
        hidden = tf.nn.softmax(first(x), axis=0)
        if step == 4:
            tbdbg.breakpoint()
        loss = tf.reduce_mean((second(hidden + 1) - 1) ** 2)
    optimizer.apply(tape.gradient(loss, second.weights), second.weights)
