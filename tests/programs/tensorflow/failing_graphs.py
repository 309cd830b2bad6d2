"""Graphs that fail, in the debugger's copy or by the program's own fault: `failing_graphs.py CASE [ARGUMENTS]`.

Each case prints as JSON what a failure must not change.
"""

import json
import sys

import keras
import numpy as np
import tensorflow as tf
from ways import COMPILE_OPTIONS

from tb_debugger_plugin.adapters.tensorflow import private
from tb_debugger_plugin.adapters.tensorflow.graphs import function_defs, step_numbers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(16, 3)).astype("float32")
y = np.ones((16, 1), "float32")


def network():
    layers = keras.layers
    inner = layers.Dense(4, name="hidden"), layers.Dropout(0.5), layers.BatchNormalization()
    return keras.Sequential([keras.Input((3,)), *inner, layers.Dense(1)])


def sabotage(when):
    """Put a fault into the debugger's own part of the graph, in place of its sum."""
    calls = iter(range(100))
    sizes = []

    def fails_in_third_call():
        if next(calls) == 2:
            raise MemoryError
        return np.zeros(sizes[-1], np.float32)

    def total(numbers, checked, weights, others):
        sizes.append(5 + len(others))
        definition = numbers._definition
        tensors = [*(each for _, each in checked), *weights]
        after = ["^" + reference.partition(":")[0] for reference, _ in tensors]
        if when == "at_once":
            node = function_defs.add_node(
                definition, "L2Loss", [function_defs.add_constant(definition, 0, tf.int8)], T=6
            )
        else:
            node = function_defs.add_node(definition, "PyFunc", after, Tin=[], Tout=[1])
            node.attr["token"].s = private.host_function_token(fails_in_third_call)
        return node.name + ":output:0", 1

    step_numbers.StepNumbers.add = total


def weights_of(model):
    return [each.ravel().tolist() for each in model.get_weights()]


def fit(model, way, *data):
    model.compile("adam", "mse", **COMPILE_OPTIONS[way])
    history = model.fit(*data, shuffle=False, verbose=0).history
    print(json.dumps([history["loss"], [int(model.optimizer.iterations)], *weights_of(model)]))


def sabotaged_fit(when, way):
    sabotage(when)
    fit(network(), way, x, y, 4)


def sabotaged_step_with_many_effects():
    sabotage("later")
    model = network()
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
    optimizer.build(model.trainable_weights)
    count = tf.Variable(0)
    noted = []
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    batches = iter(tf.data.Dataset.from_tensor_slices(x).batch(4))

    @tf.function
    def step():
        if count.assign_add(1) > 1:
            tf.numpy_function(lambda: noted.append(1), [], [])
        key = tf.constant(0, tf.int64)
        table.insert(key, table.lookup(key) + 1)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(next(batches), training=True) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    losses = [float(step()) for _ in range(4)]
    counts = [int(count), len(noted), int(table.lookup(tf.constant(0, tf.int64)))]
    print(json.dumps([losses, counts, *weights_of(model)]))


def a_token_out_of_range_under_xla():
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(3, 1, name="table")])
    fit(model, "xla", np.array([1, 2, 0, 7, 1, 2]), y[:6], 2)


def an_index_out_of_range_in_an_xla_loop():
    weight = tf.Variable([1.0, 2.0])
    optimizer = keras.optimizers.SGD(0.1)
    optimizer.build([weight])

    @tf.function(jit_compile=True)
    def epoch():
        for step in tf.range(3):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(weight**2) * tf.gather([1.0, 2.0], step)
            optimizer.apply([tape.gradient(loss, weight)], [weight])

    epoch()
    epoch()
    print(json.dumps([weight.numpy().tolist(), [int(optimizer.iterations)]]))


def own_errors_and_then_a_nan(way):
    model = network()
    count = tf.Variable(0)
    noted = []
    batches = iter(tf.data.Dataset.from_tensor_slices(x[:11]).batch(4))

    @tf.function(jit_compile=way == "xla")
    def forward(batch, rows):
        return tf.reshape(model(batch), [rows])  # The last batch is too short.

    @tf.function
    def step(rows, is_fine):
        effects = [count.assign_add(1), tf.numpy_function(lambda: noted.append(1) or 0, [], tf.int64)]
        with tf.control_dependencies(effects):
            batch = next(batches)
        with tf.control_dependencies([batch]):
            tf.Assert(is_fine, ["refused"])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(forward(batch, rows))
        return tape.gradient(loss, model.trainable_weights)

    errors = []
    for is_fine in (False, True, True, True):
        try:
            step(tf.constant(4), tf.constant(is_fine))
        except tf.errors.OpError as error:
            errors.append([type(error).__name__, "in step" in str(error) or "in forward" in str(error)])
    print(json.dumps([errors, int(count), len(noted)]), flush=True)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x)) * np.nan
    tape.gradient(loss, model.trainable_weights)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
