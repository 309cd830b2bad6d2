"""A regression with a trouble from `spike_data.py`: `spike_regression.py fit|xla|tape|ragged TROUBLE`.

It prints each step's loss, and then its weights. `ragged` is `tape` with a ragged batch, and both need TensorFlow.
"""

import sys

import keras
from keras import layers
from spike_data import data, rate_at

way, trouble = sys.argv[1:]
x, y = data(trouble)
keras.utils.set_random_seed(0)
inner = [layers.Dense(16, "tanh", name="first"), layers.BatchNormalization(name="norm"), layers.Dense(1, name="last")]
model = keras.Sequential([keras.Input((6,)), *inner], name="net")
optimizer = keras.optimizers.SGD(0.02)


def steep(y, prediction):
    return (prediction - y[:, :1]) ** 2 + keras.ops.sin(prediction * y[:, 1:])


if way in ("tape", "ragged"):
    import tensorflow as tf

    for step in range(len(x) // 16):
        optimizer.learning_rate.assign(rate_at(step, trouble))
        inputs = tf.constant(x[16 * step :][:16])
        targets = tf.constant(y[16 * step :][:16])
        if way == "ragged":
            inputs = tf.RaggedTensor.from_tensor(inputs).to_tensor()
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(inputs, training=True) - targets) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)  # call
        print(float(loss))
else:
    model.compile(optimizer, steep if trouble == "steep" else "mse", jit_compile=way == "xla")
    report = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda step, logs: optimizer.learning_rate.assign(rate_at(step, trouble)),
        on_train_batch_end=lambda step, logs: print(logs["loss"]),
    )
    model.fit(x, y, batch_size=16, shuffle=False, verbose=0, callbacks=[report])  # call
print([each.tolist() for each in model.get_weights()])
