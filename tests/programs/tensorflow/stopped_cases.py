"""Programs to stop in, each with something that is TensorFlow's or Keras's own: `stopped_cases.py CASE [ARGUMENT]`."""

import json
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from tensorflow.python.eager import context

import tb_debugger_plugin as tbdbg

keras.utils.set_random_seed(0)
x = np.random.normal(size=(24, 3)).astype("float32")
y = np.ones((24, 1), "float32")


def network():
    hidden = layers.Dense(4, name="hidden")  # made
    return keras.Sequential([keras.Input((3,)), hidden, layers.Dense(1, name="head")], name="net")


def predicting():
    model = network()
    model.predict(x, 8, verbose=0)


def evaluating():
    model = network()
    model.compile("sgd", "mse")
    model.evaluate(x, y, 8, verbose=0)


def subclassed_in_mixed_precision():
    class Model(keras.Model):
        def __init__(self):
            super().__init__(name="m")
            self.table = layers.Embedding(5, 2, name="table")
            self.out = layers.Dense(1, name="out")

        def call(self, tokens):
            return self.out(self.out(self.table(tokens)) * tf.ones(2, "float16"))

    keras.mixed_precision.set_global_policy("mixed_float16")
    model = Model()
    model.compile("adam", "mse")
    model.fit(np.array([1, 3]), np.array([[0.5], [0.5]]), verbose=0)


def recurrence_and_attention():
    inputs = keras.Input((4, 3))
    z = layers.Bidirectional(layers.LSTM(2, return_sequences=True), name="both")(layers.Masking()(inputs))
    z = layers.MultiHeadAttention(2, 2, dropout=0.1, name="attention")(z, z, use_causal_mask=True)
    model = keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(layers.BatchNormalization()(z))))
    model.compile(keras.optimizers.AdamW(global_clipnorm=1.0), "mse", metrics=["mae"])
    rescale = layers.Rescaling(0.5)
    data = tf.data.Dataset.from_tensor_slices((x.reshape(6, 4, 3), y[:6])).batch(2).map(lambda a, b: (rescale(a), b))
    print(json.dumps(model.fit(data, validation_data=data, epochs=3, verbose=0, shuffle=False).history["val_loss"]))


def watching_in_a_graph_loop():
    w = tf.Variable(2.0, name="w")

    @tf.function
    def train():
        with tf.GradientTape() as tape:
            z = tf.constant(1.0)
            for i in tf.range(3):
                z = tbdbg.watch("power", z * w)
                if i == 1:
                    z = tbdbg.watch("branch", z + 1)
        tbdbg.watch("half", tf.cast(z, tf.bfloat16))
        tbdbg.watch("text", tf.strings.as_string(z))
        tbdbg.breakpoint()  # here
        return tape.gradient(z, w)

    print(float(train()))


def seeded_draws():
    model = network()
    traces = []

    @tf.function
    def draw():
        traces.append(1)
        noise = tf.random.normal((2, 3)) + tf.random.uniform((2, 3)) + tf.random.truncated_normal((2, 3))
        return tf.reduce_sum(model(noise)) + tf.cast(tf.random.uniform((), 0, 1000, tf.int32), tf.float32)

    results = []
    for step in range(9):
        if step in (3, 6):
            tbdbg.breakpoint()
        results.append(float(draw()))
    print(json.dumps([len(traces), *results]))


def two_steps_a_call_and_a_validation():
    model, optimizer = network(), keras.optimizers.SGD(0.1)

    @tf.function
    def train(rows):
        for batch in tf.split(rows, 2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(batch) - 1) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    train(x[:8])
    train(x[8:16])
    model.compile(optimizer, "mse")
    print(json.dumps([x.tolist(), model.evaluate(x, y, 24, verbose=0)]))


def attaching_after_training(address):
    def hooked():
        methods = [each for each in vars(keras.Operation).values() if callable(each)]
        return tf.GradientTape.gradient, methods, context.context().op_callbacks[:]

    model = network()
    model.compile("sgd", "mse")
    model.fit(x, y, verbose=0)
    before = hooked()
    with tbdbg.attach(address):
        model.fit(x, y, verbose=0)
        model(x)
        model.save("model.keras")
    assert hooked() == before
    print(json.dumps(np.allclose(keras.saving.load_model("model.keras")(x), model(x))))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
