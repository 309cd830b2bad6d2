"""Ten steps of eight rows, in which a NaN or an Inf appears: `nonfinite_steps.py CASE [ARGUMENTS]`.

A case prints its losses, and at its exit says on stderr whether its weights are finite. Its guilty line is marked.
"""

import atexit
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import tensorflow as tf
from cpu_devices import two_cpus
from keras import layers, ops
from ways import COMPILE_OPTIONS, WRAPS

import tb_debugger_plugin as tbdbg

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(80, 4)).astype("float32")
y = rng.normal(size=(80, 1)).astype("float32")


def rows_of(step):
    return x[step * 8 : step * 8 + 8]


def report_at_exit(weights):
    atexit.register(lambda: print("finite", all(np.isfinite(each.numpy()).all() for each in weights), file=sys.stderr))


def sequential(*inner, shape=(4,), dtype=None):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *inner])
    report_at_exit(model.trainable_weights)
    return model


def dense(activation="tanh"):
    return sequential(layers.Dense(8, activation), layers.Dense(1))


class Root(layers.Layer):
    def call(self, x):
        return ops.sqrt(x + 50)  # origin


def rooted(bad_row=43, has_batch_norm=True):
    """Return a model that takes a square root, and make one row of the data too negative for it."""
    x[bad_row] = -100
    norm = [layers.BatchNormalization()] if has_batch_norm else []
    return sequential(Root(), layers.Dense(8), *norm, layers.Dropout(0.3), layers.Dense(1))


def fit(model, optimizer="sgd", loss="mse", way="graph", inputs=x, targets=y):
    log = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: print(logs["loss"]))
    model.compile(optimizer, loss, **COMPILE_OPTIONS[way])
    model.fit(inputs, targets, batch_size=8, shuffle=False, verbose=0, callbacks=[log])


def custom_loop(model, way, loss_of):
    optimizer = keras.optimizers.Adam(0.01)

    @WRAPS[way]
    def train(batch):
        with tf.GradientTape() as tape:
            loss = loss_of(batch)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    for step in range(10):
        print(float(train(tf.constant(rows_of(step)))))


def eager_loop(model, batch_of=rows_of, guard=None):
    """Train with no tf.function. `guard` names what the loop itself does about a NaN loss."""
    optimizer = keras.optimizers.Adam(0.01)
    for step in range(10):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(batch_of(step), training=True))
        if guard == "skip_backward" and np.isnan(loss):
            continue
        if guard == "exit" and np.isnan(loss):
            raise SystemExit(1)
        if guard == "check_numerics":
            tf.debugging.check_numerics(loss, "loss")
        gradients = tape.gradient(loss, model.trainable_weights)
        if guard == "skip_update" and tf.math.is_nan(loss):
            continue
        optimizer.apply(gradients, model.trainable_weights)


# Faults.


def in_a_layer(way, optimizer="adam"):
    fit(rooted(), optimizer, way=way)


def in_the_data(part, value):
    {"x": x[:, 1], "y": y}[part][26] = float(value)
    fit(dense(activation=None))


def exploding_updates():
    fit(dense(activation=None), keras.optimizers.SGD(50.0))


def a_label_out_of_range():
    labels = rng.integers(3, size=80)
    labels[35] = 7
    model = sequential(layers.Dropout(0.5), layers.Dense(3))
    fit(model, "adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), "xla", targets=labels)


def only_under_xla():
    def ratio(batch):
        return tf.raw_ops.SqrtGrad(y=batch, dy=batch)  # origin

    x[:] = 1
    x[20] = 0
    model = dense()
    custom_loop(model, "xla", lambda batch: tf.reduce_mean(model(ratio(batch))))


def in_the_backward_pass(way):
    def length(z):
        squares = tf.reduce_sum(z * z, -1)
        return tf.sqrt(squares)  # origin

    x[16:24] = 0
    model = sequential(layers.Dense(3, use_bias=False))
    custom_loop(model, way, lambda batch: tf.reduce_mean(length(model(batch))))


def in_a_loop_and_a_conditional(way):
    def unrolled(z, batch):
        for i in tf.range(3):
            if i == 2:  # noqa: SIM108
                z = z * tf.exp(batch[:, :1])  # origin
            else:
                z = tf.tanh(z)
        return z

    x[33, 0] = 1000
    model = dense()
    custom_loop(model, way, lambda batch: tf.reduce_mean(unrolled(model(batch), batch)) * 1e-3)


def in_the_backward_pass_of_a_graph_loop():
    def unrolled(z):
        for _ in tf.range(2):
            z = z * z
            z = tf.sqrt(z)  # origin
        return z

    x[16:24] = 0
    model = sequential(layers.Dense(3, use_bias=False))
    custom_loop(model, "graph", lambda batch: tf.reduce_sum(unrolled(model(batch))))


def with_an_epoch_in_one_function():
    @tf.function
    def epoch(data):
        for batch in data:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(batch, training=True) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    model = rooted()
    optimizer = keras.optimizers.SGD(0.01)
    optimizer.build(model.trainable_weights)
    epoch(tf.data.Dataset.from_tensor_slices(x).batch(8))


def in_the_optimizer(way):
    class Normalized(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, learning_rate * gradient / ops.abs(gradient))  # origin

    x[24:32, 2] = 0
    fit(dense(), Normalized(0.01), way=way)


def partly_compiled(*compiled):
    def part(function):
        return tf.function(function) if function.__name__ in compiled else function

    @part
    def forward(batch):
        return model(batch, training=True)

    @part
    def gradients(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(forward(batch) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    @part
    def update(grads):
        optimizer.apply_gradients(zip(grads, model.trainable_weights, strict=True))

    model = rooted()
    optimizer = keras.optimizers.Adam()
    for step in range(10):
        update(gradients(tf.constant(rows_of(step))))


def with_plain_variables(way):
    @WRAPS[way]
    def train(count):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(w * w) / count  # origin
        w.assign_sub(0.01 * tape.gradient(loss, w))

    w = tf.Variable([1.0, 2.0], name="w")
    report_at_exit([w])
    for step in range(6):
        train(tf.constant(3.0 - step))
        tbdbg.step()


def in_a_hand_written_update(way):
    @WRAPS[way]
    def train(step):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        for weight, gradient in zip(model.weights, tape.gradient(loss, model.weights)):  # noqa: B905
            change = 0.01 * gradient / (step - 3)  # origin
            weight.assign_sub(change)

    model = dense()
    for step in range(10):
        train(tf.constant(float(step)))


def wire_log(squares):
    return ops.log(squares)  # origin


def wire_sqrt(squares):
    return ops.sqrt(squares)  # origin


def wire_exponential(squares):
    return layers.Activation("exponential")(100 - 1e12 * squares)  # origin


def in_a_functional_model(way, wiring):
    x[43] = 0
    inputs = keras.Input((4,))
    squares = ops.sum(layers.Dense(8, use_bias=False)(inputs) ** 2, -1, keepdims=True)
    model = keras.Model(inputs, globals()[wiring](squares))
    report_at_exit(model.trainable_weights)
    fit(model, way=way)


def with_bare_variables_and_no_step_call():
    weight = tf.Variable(tf.ones((4, 1)))
    report_at_exit([weight])
    x[6] = 0
    for step in range(10):
        with tf.GradientTape() as tape:
            loss = tf.sqrt(tf.abs(x[step : step + 1] @ weight))  # origin
        weight.assign_sub(0.01 * tape.gradient(loss, weight))


def in_the_second_model_of_a_gan():
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.generator = keras.Sequential([keras.Input((2,)), layers.Dense(4)])
            self.critic = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
            self.optimizers = [keras.optimizers.SGD(0.01), keras.optimizers.SGD(0.01)]
            self.built = True

        def train_step(self, data):
            real, weight = data
            noise = tf.random.normal((8, 2))
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.critic(self.generator(noise)) - self.critic(real))
            self.optimizers[0].apply(tape.gradient(loss, self.critic.trainable_weights), self.critic.trainable_weights)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.critic(self.generator(noise)) / weight)  # origin
            weights = self.generator.trainable_weights
            self.optimizers[1].apply(tape.gradient(loss, weights), weights)
            return {"loss": loss}

    y[:] = 1
    y[50] = 0
    model = Gan()
    report_at_exit(model.trainable_weights)
    fit(model, "rmsprop", loss=None)


def a_fully_masked_row():
    def attend(z, batch):
        scores = tf.where(batch > 0, z, -np.inf)
        return tf.nn.softmax(scores)  # origin

    x[:, 0] = 1
    x[20] = -1
    model = dense()
    custom_loop(model, "eager", lambda batch: tf.reduce_mean(attend(model(batch), batch) ** 2))


def in_mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    fit(rooted(), "adam")


def behind_an_embedding_and_an_lstm():
    def relative_error(target, prediction):
        return ops.square(prediction / target - 1)  # origin

    tokens = rng.integers(20, size=(80, 5))
    targets = np.abs(y) + 1
    targets[18] = 0
    model = sequential(layers.Embedding(20, 4), layers.LSTM(4), layers.Dense(1), shape=(5,), dtype="int32")
    fit(model, "adam", relative_error, inputs=tokens, targets=targets)


def that_does_not_come_again():
    def divide(z):
        for _ in tf.range(1):
            z = z / tf.ensure_shape(tf.numpy_function(lambda: np.float32(next(calls)), [], tf.float32), [])
        return z

    calls = iter(range(3, -10, -1))
    model = dense()
    custom_loop(model, "graph", lambda batch: tf.reduce_mean(divide(model(batch))))


def on_the_second_replica():
    tf.distribute.experimental_set_strategy(tf.distribute.MirroredStrategy(two_cpus()))
    fit(rooted(bad_row=46), "adam")


def in_a_guarded_eager_loop(guard):
    eager_loop(rooted(has_batch_norm=False), guard=guard)


def with_check_numerics_in_a_function():
    model = rooted(has_batch_norm=False)
    custom_loop(model, "graph", lambda batch: tf.debugging.check_numerics(tf.reduce_mean(model(batch)), "loss"))


def at_every_loss_scale(way):
    def length(target, prediction):
        return ops.sqrt(ops.square(prediction - prediction))  # origin

    fit(dense(), keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=64.0), length, way)


def make_one_zero_among_positives():
    np.abs(x, out=x)
    x[43, 1] = 0


def in_a_map_function(next_stage):
    def prepare(rows, target):
        return tf.math.log(rows), target  # origin

    make_one_zero_among_positives()
    model = dense(activation=None)
    data = tf.data.Dataset.from_tensor_slices((x, y)).map(prepare, num_parallel_calls=2)
    if next_stage == "shuffle":
        data = data.shuffle(1)
    elif next_stage == "map":
        data = data.map(lambda rows, target: (rows * 2, target))
    model.compile("sgd", "mse")
    model.fit(data.batch(8).prefetch(2), verbose=0)


def on_a_worker_thread():
    ThreadPoolExecutor().submit(eager_loop, rooted(has_batch_norm=False)).result()


def in_a_batch_from_another_thread():
    def prepare(step):
        return tf.math.log(rows_of(step))  # origin

    make_one_zero_among_positives()
    model = dense(activation=None)
    batches = list(ThreadPoolExecutor(1).map(prepare, range(10)))
    eager_loop(model, batches.__getitem__)


def ahead_of_batch_norm():
    make_one_zero_among_positives()
    logarithm = layers.Lambda(lambda rows: ops.log(rows))  # origin
    fit(sequential(logarithm, layers.BatchNormalization(), layers.Dense(1)))


def in_a_loaded_weight(state):
    table = np.ones((80, 4), "float32")
    table[43, 1] = np.nan
    embedding = layers.Embedding(80, 4, weights=[table], trainable=state == "trainable", name="words")
    fit(sequential(embedding, layers.Dense(1), shape=(), dtype="int32"), "adam", inputs=np.arange(80))


def diverging():
    fit(sequential(layers.Dense(1)), inputs=x * 300)


# Batches that the program skips by itself.


def skipped_in_a_function():
    @tf.function
    def train(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(batch))
        gradients = tape.gradient(loss, model.trainable_weights)
        if tf.math.is_finite(loss):
            optimizer.apply(gradients, model.trainable_weights)
        return loss

    model = rooted(has_batch_norm=False)
    optimizer = keras.optimizers.Adam(0.01)
    optimizer.build(model.trainable_weights)
    for step in range(10):
        print(float(train(tf.constant(rows_of(step)))))


def skipped_ahead_of_the_model():
    x[43] = -100
    model = dense()
    optimizer = keras.optimizers.Adam(0.01)
    for step in range(10):
        batch = tf.math.log(rows_of(step) + 50)  # origin
        if tf.reduce_any(tf.math.is_nan(batch)):
            continue
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(rows_of(step), training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


# Healthy runs.


def a_loss_scaler_that_overflows():
    keras.mixed_precision.set_global_policy("mixed_float16")
    fit(dense(), "adam", targets=y * 30)


def seeded_draws():
    model = dense()
    custom_loop(model, "graph", lambda batch: tf.reduce_mean(model(batch + tf.random.normal((8, 4)))))


def a_nan_that_reaches_nothing():
    def loss_of(batch):
        tf.math.log(-batch)
        return tf.reduce_mean(model(batch))

    model = dense()
    custom_loop(model, "eager", loss_of)


def a_mask_under_xla():
    def loss_of(batch):
        return tf.reduce_sum(tf.nn.softmax(model(batch) * x[0] + [0, 0, 0, -np.inf]) ** 2)

    model = dense()
    custom_loop(model, "xla", loss_of)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
