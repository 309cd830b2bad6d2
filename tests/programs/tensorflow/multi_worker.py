"""One of two workers that `TF_CONFIG` describes. Worker 1 has a bad loss at step 3. Each writes its last weights.

With the argument `eager`, the step is not compiled.
"""

import json
import sys

import keras
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id
with strategy.scope():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="fc")])
    optimizer = keras.optimizers.SGD(0.01)
    optimizer.build(model.trainable_weights)


def replica_step(divisor):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(tf.ones((2, 2)))) / divisor  # origin
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


wrap = (lambda step: step) if "eager" in sys.argv else tf.function
train = wrap(lambda divisor: strategy.run(replica_step, (divisor,)))
try:
    for step in range(6):
        train(tf.constant(float(step != 3 or rank != 1)))
finally:
    with open(f"weights{rank}.json", "w") as file:
        json.dump([each.value.values[0].numpy().tolist() for each in model.weights], file)
