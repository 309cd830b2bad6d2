"""Ways to train, each run with a bad batch and then without it. It prints whether each ends in the same state."""

import json
import sys

import keras
import numpy as np
import tensorflow as tf
from cpu_devices import two_cpus

strategy = tf.distribute.MirroredStrategy(two_cpus())
BAD_STEP = 2


def batches(bad_row):
    """Return five batches of four rows, or without a `bad_row` the four good ones. A row of zeros has no gradient."""
    x = np.random.default_rng(0).uniform(1, 2, (5, 4, 2)).astype("float32")
    if bad_row is None:
        return np.delete(x, BAD_STEP, 0)
    x[BAD_STEP, bad_row] = 0
    return x


def network():
    keras.utils.set_random_seed(0)
    root = keras.layers.Lambda(lambda z: tf.sqrt(tf.abs(z)))
    layers = keras.layers.Dense(3, use_bias=False), root, keras.layers.BatchNormalization(), keras.layers.Dense(1)
    return keras.Sequential([keras.Input((2,)), *layers])


def shared_out(batch):
    return strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(np.split(batch, 2)[context.replica_id_in_sync_group])
    )


def copies_of(variables):
    return [copy for each in variables for copy in strategy.experimental_local_results(each.value)]


def on_replicas(x):
    with strategy.scope():
        model, optimizer = network(), keras.optimizers.AdamW(0.1)
        optimizer.build(model.trainable_weights)

    def step(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(rows, training=True) - rows[:, :1]) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights))

    for batch in x:
        strategy.run(step, (shared_out(batch),))
    return copies_of([*model.weights, *optimizer.variables])


def fitted_on_replicas(x):
    with strategy.scope():
        model = network()
        model.compile(keras.optimizers.AdamW(0.1), "mse", run_eagerly=True)
    model.fit(x.reshape(-1, 2), x.reshape(-1, 2)[:, :1], 4, shuffle=False, verbose=0)
    return copies_of([*model.weights, *model.optimizer.variables])


def gradient_of(weight, rows):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.sqrt(tf.abs(rows * weight)))
    return tape.gradient(loss, weight)


def by_hand(x, wrap_gradient=lambda each: each, wrap_update=lambda each: each):
    weight, momentum, seen = tf.Variable([1.0, 2.0]), tf.Variable([0.0, 0.0]), tf.Variable(0.0)
    differentiate = wrap_gradient(lambda rows: gradient_of(weight, rows))

    @wrap_update
    def update(gradient):
        momentum.assign(0.9 * momentum + gradient / tf.norm(gradient))
        weight.assign_sub(0.1 * momentum)
        weight.assign(0.99 * weight)

    for batch in x:
        update(differentiate(tf.constant(batch)))
        seen.assign_add(1 / len(x))  # This has nothing to do with the gradients, and so goes on.
    return weight, momentum, seen


def by_hand_on_replicas(x):
    with strategy.scope():
        weight = tf.Variable([1.0, 2.0], aggregation=tf.VariableAggregation.MEAN)
    for batch in x:
        strategy.run(lambda rows: weight.assign(0.9 * weight - gradient_of(weight, rows)), (shared_out(batch),))
    return weight.values


def by_hand_and_sparse(x):
    table = tf.Variable([1.0, 2.0, 3.0])
    for batch in x:
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(tf.sqrt(batch * tf.gather(table, [0, 2])))
        table.scatter_sub(tape.gradient(loss, table))
    return [table]


def from_a_pipeline(x, has_python=False):
    """The bad batch comes in the first of two epochs, from a map that counts what it is given."""
    weight, count, calls = tf.Variable([1.0, 2.0]), tf.Variable(0), []

    def prepare(rows):
        count.assign_add(1)
        if has_python:
            tf.py_function(lambda: calls.append(1), [], [])
        return tf.math.log(rows)

    data = tf.data.Dataset.from_tensor_slices(x).shuffle(5, seed=0).map(prepare)
    order = []
    for _ in range(2):
        for rows in data:
            order.append(float(rows[0, 0]))
            weight.assign_sub(0.1 * gradient_of(weight, rows))
    return [order, int(count), len(calls)]


def in_a_loop_over_a_generator(x):
    weight, taken = tf.Variable([1.0, 2.0]), []

    def rows():
        for batch in x:
            taken.append(1)
            yield batch

    @tf.function
    def step(data):
        total = tf.zeros(2)
        for batch in data:
            total += tf.reduce_mean(batch / batch, 0)
        weight.assign_sub(gradient_of(weight, total))

    step(tf.data.Dataset.from_generator(rows, output_signature=tf.TensorSpec((4, 2))))
    return len(taken)


def is_same(train, bad_row=3, **options):
    pairs = zip(train(batches(bad_row), **options), train(batches(None), **options), strict=True)
    return all(np.allclose(one.numpy(), other.numpy(), rtol=1e-5) for one, other in pairs)


def with_an_optimizer():
    return {
        "first replica": is_same(on_replicas, 0),
        "second replica": is_same(on_replicas),
        "fit": is_same(fitted_on_replicas),
    }


def with_none():
    return {
        "eager": is_same(by_hand),
        "compiled gradient": is_same(by_hand, wrap_gradient=tf.function),
        "compiled update": is_same(by_hand, wrap_update=tf.function),
        "replicas": is_same(by_hand_on_replicas),
        "sparse": is_same(by_hand_and_sparse),
    }


def with_state_in_the_data():
    return [from_a_pipeline(batches(3)), from_a_pipeline(batches(3), True), in_a_loop_over_a_generator(batches(3))]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
