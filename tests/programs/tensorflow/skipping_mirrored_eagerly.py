"""Eager steps on two replicas, of which the second divides by 0. It prints whether the weights have stayed finite."""

import json

import keras
import numpy as np
import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    optimizer = keras.optimizers.SGD()
    optimizer.build(model.trainable_weights)


def replica_step(divisor):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(tf.ones((2, 2)))) / divisor
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


for step in range(3):
    strategy.run(replica_step, (float(step != 1),))
print(json.dumps(all(np.isfinite(each).all() for each in model.get_weights())))
