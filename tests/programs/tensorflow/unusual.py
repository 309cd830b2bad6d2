"""Unusual but legal TensorFlow and Keras programs: `unusual.py CASE`.

Numbers are rounded, since a tap can change fusion. Some cases write files into the working directory.
"""

import contextlib
import copy
import io
import pickle
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from cpu_devices import two_cpus
from keras import layers, ops

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(8, 3)).astype("float32")
y = rng.normal(size=(8, 1)).astype("float32")


def show(*items):
    for item in tf.nest.flatten(items):
        array = np.asarray(item)
        print((np.round(array.astype("complex128"), 3) + 0).tolist() if array.dtype.kind in "fcV" else array.tolist())


def net():
    return keras.Sequential([keras.Input((3,)), layers.Dense(2, "tanh"), layers.Dense(1)])


def fit(model, *data, optimizer="sgd", loss="mse", **options):
    model.compile(optimizer, loss, **options)
    show(model.fit(*data or (x, y, 4), shuffle=False, verbose=0).history["loss"], model.get_weights()[-1])


def train(model, error, ways=(lambda step: step, tf.function)):
    optimizer = keras.optimizers.SGD(0.1)
    optimizer.build(model.trainable_variables)

    def step():
        with tf.GradientTape() as tape:
            value = tf.reduce_mean(tf.square(error()))
        optimizer.apply(tape.gradient(value, model.trainable_variables), model.trainable_variables)
        return value

    show([way(step)() for way in ways], model.trainable_variables[0])


def both_ways(function, *args):
    show(function(*args), tf.function(function)(*args))


def forward_mode():
    model = net()

    def slope(batch):
        with tf.autodiff.ForwardAccumulator(batch, tf.ones_like(batch)) as accumulator:
            output = model(batch)
        return accumulator.jvp(output)

    def hessian_times_vector(batch):
        kernel = model.trainable_variables[0].value
        with tf.autodiff.ForwardAccumulator(kernel, tf.ones_like(kernel)) as accumulator:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(batch) ** 2)
            gradient = tape.gradient(loss, kernel)
        return accumulator.jvp(gradient)

    both_ways(slope, tf.constant(x))
    both_ways(hessian_times_vector, tf.constant(x))


def jacobians():
    model = net()

    def jacobians(batch):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(batch)
            output = model(batch)
        kernel = model.trainable_variables[0].value
        looped = tape.jacobian(output, kernel, experimental_use_pfor=False)
        return tape.jacobian(output, kernel), tape.batch_jacobian(output, batch), looped

    both_ways(jacobians, tf.constant(x[:2]))


def gradients_for_each_example_through_vectorized_map():
    model = net()

    def gradient(row):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(row[None]) ** 2)
        return tape.gradient(loss, model.trainable_variables)

    both_ways(lambda batch: tf.vectorized_map(gradient, batch), tf.constant(x[:3]))
    show(tf.map_fn(lambda row: model(row[None]), tf.constant(x[:2])))


def nested_tapes():
    model = net()
    batch = tf.constant(x)

    def penalty():
        with tf.GradientTape() as inner:
            inner.watch(batch)
            output = model(batch)
        return tf.norm(inner.gradient(output, batch), axis=1)

    train(model, penalty)
    with tf.GradientTape(persistent=True) as tape:
        output = model(x)
    unused = tf.Variable(1.0)
    show(tape.gradient({"a": output}, {"bias": model.weights[-1].value}, output_gradients={"a": 2 * output}))
    show(tape.gradient(output, [unused], unconnected_gradients="zero"), tape.gradient(output, unused) is None)


def custom_and_recomputed_gradients():
    model = net()

    @tf.custom_gradient
    def rounded(z):
        return tf.round(z), lambda gradient: gradient * 2

    scale = tf.Variable(2.0)
    recomputed = tf.recompute_grad(lambda z: tf.sin(z * scale))
    train(model, lambda: rounded(model(x)) + recomputed(model(x)) + tf.grad_pass_through(tf.sign)(model(x)))


def the_profiler_and_summaries():
    folder = tempfile.mkdtemp(dir=".")
    model = net()
    writer = tf.summary.create_file_writer(folder)

    def loss():
        with writer.as_default(), tf.profiler.experimental.Trace("loss"):
            tf.summary.write("mean", tf.reduce_mean(model(x)), step=1)
        return model(x)

    with tf.profiler.experimental.Profile(folder):
        train(model, loss)
    writer.close()
    (events,) = tf.io.gfile.glob(f"{folder}/*.v2")
    show(len(list(tf.data.TFRecordDataset(events))))


def a_saved_model_that_is_trained_on():
    model = net()
    model.export("exported", verbose=False)
    loaded = tf.saved_model.load("exported")
    show(loaded.serve(x), loaded.signatures["serving_default"](tf.constant(x)))
    train(loaded, lambda: loaded.serve(x))


def conversion_to_tensorflow_lite():
    model = net()
    train(model, lambda: model(x), [lambda step: step])
    with contextlib.redirect_stdout(io.StringIO()):
        interpreter = tf.lite.Interpreter(model_content=tf.lite.TFLiteConverter.from_keras_model(model).convert())
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x[:1])
    interpreter.invoke()
    show(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))


def models_that_are_saved_cloned_copied_and_pickled():
    model = net()
    fit(model, x, y)
    model.save("model.keras")
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    others = keras.saving.load_model("model.keras"), clone, copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    show([each.get_weights() for each in others], others[3](x[:1]))
    tf.train.Checkpoint(model=clone).read(tf.train.Checkpoint(model=others[0]).write("checkpoint")).expect_partial()
    show(clone(x[:1]))


def ragged_and_sparse_tensors():
    table = layers.Embedding(5, 3)
    dense = layers.Dense(1)
    model = keras.Sequential([keras.Input((3,), sparse=True), dense])
    sparse = tf.sparse.from_dense(x * (x > 0))
    train(model, lambda: model(sparse))
    table.build()
    tokens = tf.ragged.constant([[1, 2], [3], [0, 4, 4]])
    train(table, lambda: tf.reduce_sum(tf.ragged.map_flat_values(table, tokens), 1))


def strings_and_lookup_tables():
    words = layers.TextVectorization(output_sequence_length=2)
    texts = tf.constant([["a b"], ["b c\0"], ["é"], [""]])
    words.adapt(texts)
    seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)

    class Count(layers.Layer):
        def call(self, texts):
            seen.insert(texts[:, 0], seen.lookup(texts[:, 0]) + 1)
            return tf.strings.lower(texts)

    inputs = keras.Input((1,), dtype="string")
    outputs = layers.Dense(1)(layers.Flatten()(layers.Embedding(8, 2)(words(Count()(inputs)))))
    fit(keras.Model(inputs, outputs), texts, y[:4], 2)
    show(seen.lookup(texts))


def loops_branches_and_a_tensor_array():
    model = net()

    def unrolled():
        rows = tf.TensorArray(tf.float32, 0, dynamic_size=True)
        for place in tf.range(3):
            row = tf.switch_case(place, [lambda: model(x), lambda: model(x) * 2], lambda: tf.ones((8, 1)))
            rows = rows.write(place, row)
        stacked = rows.stack()
        return tf.cond(tf.reduce_sum(stacked) > 0, lambda: tf.scan(tf.add, stacked), lambda: -stacked)

    train(model, unrolled)


def a_pipeline_that_calls_a_model():
    encoder = keras.Sequential([keras.Input((3,)), layers.Dense(3)])

    def rows(start):
        return tf.data.Dataset.from_tensor_slices((x, y)).skip(start).take(3).filter(lambda row, _: row[0] < 9)

    data = tf.data.Dataset.range(2).interleave(rows, 2, num_parallel_calls=2).shuffle(6, seed=1).batch(4)
    fit(net(), data.map(lambda batch, target: (encoder(batch), target), num_parallel_calls=2).cache().prefetch(1))
    pairs = tf.TensorSpec((None, 3)), tf.TensorSpec((None, 1))
    fit(net(), tf.data.Dataset.from_generator(lambda: [(x, y), (x[:1], y[:1])], output_signature=pairs))


def loops_over_data_inside_a_function():
    model = net()
    optimizer = keras.optimizers.SGD(0.1)
    optimizer.build(model.trainable_variables)
    data = tf.data.Dataset.from_tensor_slices(x).batch(4)

    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(batch) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    @tf.function
    def epochs(iterator):
        total = data.map(lambda batch: batch * 2).reduce(0.0, lambda total, batch: total + step(batch))
        for batch in iterator:
            total += step(batch)
        for place, batch in tf.data.Dataset.from_tensors(x).repeat().enumerate():
            if place == 1:
                break
            total += step(batch)
        return total, data.reduce(0.0, lambda total, batch: total + tf.reduce_sum(model(batch)))

    show(epochs(iter(data)), optimizer.iterations)


def python_inside_a_graph():
    model = net()
    calls = []

    def inside(z):
        calls.append(1)
        return model(tf.tile(z, [1, 3]))

    def loss():
        tf.print("loss", output_stream="file://printed.txt")
        noted = tf.numpy_function(lambda z: calls.append(2) or z, [tf.stop_gradient(model(x))], tf.float32)
        return tf.py_function(inside, [model(x)], tf.float32) * noted

    Path("printed.txt").write_text("")
    train(model, loss)
    show(sorted(calls), Path("printed.txt").read_text())


def random_generators():
    model = net()
    generator = tf.random.Generator.from_seed(1)
    seeds = keras.random.SeedGenerator(2)

    def loss():
        noise = generator.normal((8, 3)) + keras.random.normal((8, 3), seed=seeds) + tf.random.uniform((8, 3))
        return model(x + noise)

    def twice_in_a_graph(step):
        once = tf.function(step)
        return lambda: [once(), once()]

    train(model, loss, [lambda step: step, twice_in_a_graph])
    show(generator.state, seeds.state)


def complex_numbers_and_doubles():
    class Spectrum(layers.Layer):
        def call(self, batch):
            return tf.signal.fft(tf.complex(batch, batch))

    model = keras.Sequential([keras.Input((3,)), layers.Dense(2, dtype="float64")])
    spectrum = Spectrum(dtype="float64")
    train(model, lambda: tf.abs(spectrum(model(x))))
    weight = tf.Variable([1 + 2j])

    def step():
        with tf.GradientTape() as tape:
            loss = tf.abs(weight * weight)
        return weight.assign_sub(0.1 * tape.gradient(loss, weight)).read_value()

    both_ways(step)


def narrow_and_quantized_types():
    class Narrow(layers.Layer):
        def call(self, batch):
            eight = tf.cast(batch, tf.dtypes.experimental.float8_e4m3fn)
            quantized = tf.quantization.quantize(batch, -4, 4, tf.qint8).output
            return batch, eight, quantized, tf.cast(batch, tf.uint64), batch > 0, batch[:0]

    model = net()
    narrow = Narrow()
    train(model, lambda: narrow(model(x))[0])
    model.quantize("int8")
    show(model.predict(x, verbose=0))


def mirrored_strategy():
    strategy = tf.distribute.MirroredStrategy(two_cpus())
    with strategy.scope():
        fit(keras.Sequential([keras.Input((3,)), layers.BatchNormalization(synchronized=True)]), x, x, 8)
        model = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
        optimizer = keras.optimizers.SGD(0.1)

    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(model(batch)[:, 0] ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    (batch,) = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(x))
    both_ways(lambda: strategy.reduce("SUM", strategy.run(step, (batch,)), None))


def mixed_precision():
    for policy in ("mixed_float16", "mixed_bfloat16"):
        keras.mixed_precision.set_global_policy(policy)
        model = net()
        model.compile("sgd", "mse")
        print(round(model.fit(x, y, 4, shuffle=False, verbose=0).history["loss"][0], 1))


def recurrence_with_masks_and_state():
    tokens = np.array([[1, 2, 0], [3, 0, 0]] * 2)
    recurrent = layers.GRU(2, stateful=True, return_sequences=True)
    model = keras.Sequential(
        [
            keras.Input((3,), 2, "int32"),
            layers.Embedding(4, 2, mask_zero=True),
            recurrent,
            layers.TimeDistributed(layers.Dense(1)),
        ]
    )
    fit(model, tokens, x[:4, :, None], 2)
    show(recurrent.states)


def a_gan_with_its_own_train_step():
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.generator = keras.Sequential([keras.Input((1,)), layers.Dense(3)])
            self.critic = net()
            self.optimizers = [keras.optimizers.Adam(), keras.optimizers.RMSprop()]
            self.built = True

        def train_step(self, data):
            for sign, part, optimizer in zip((1, -1), (self.critic, self.generator), self.optimizers, strict=True):
                with tf.GradientTape() as tape:
                    fake = self.critic(self.generator(data[1]))
                    real = self.critic(data[0])
                    loss = tf.reduce_mean((fake * real - sign) ** 2)
                optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
            return {"loss": loss}

    fit(Gan())


def averaging_accumulation_constraints_and_several_steps_in_a_call():
    constrained = layers.Dense(1, kernel_constraint="non_neg", activity_regularizer="l2")
    optimizer = keras.optimizers.SGD(use_ema=True, ema_overwrite_frequency=2, gradient_accumulation_steps=2)
    fit(keras.Sequential([keras.Input((3,)), constrained]), x, y, 2, optimizer=optimizer, steps_per_execution=3)


def stateless_calls():
    model = net()

    def gradients(weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = tf.reduce_mean(model.stateless_call(weights, [], x)[0] ** 2)
        return tape.gradient(loss, weights)

    both_ways(gradients, [each * 2 for each in model.variables])
    show(model.get_weights())


def threads_that_train_and_predict():
    models = [net(), net()]
    shared = net()
    predict = tf.function(shared).get_concrete_function(tf.constant(x))

    def work(model):
        model.compile("sgd", "mse")
        return model.fit(x, y, 4, shuffle=False, verbose=0).history["loss"], predict(tf.constant(x))

    show(list(ThreadPoolExecutor(2).map(work, models)))


def tensorflow_1_graphs():
    v1 = tf.compat.v1

    def regression():
        weight = v1.get_variable("weight", (3, 1), initializer=v1.ones_initializer())
        loss = tf.reduce_mean((x @ weight - y) ** 2)
        return loss, v1.train.GradientDescentOptimizer(0.1).minimize(loss)

    wrapped = v1.wrap_function(lambda: regression()[0], [])
    show(wrapped(), wrapped())
    v1.disable_eager_execution()
    with tf.Graph().as_default(), v1.Session() as session:
        fetches = regression()
        session.run(v1.global_variables_initializer())
        show([session.run(fetches)[0] for _ in range(2)])


def numpy_behaviour():
    tf.experimental.numpy.experimental_enable_numpy_behavior()
    model = net()
    train(model, lambda: (model(x).T.reshape(-1) + 1).astype("float32"))


def extension_types_and_concrete_functions():
    class Masked(tf.experimental.ExtensionType):
        values: tf.Tensor
        mask: tf.Tensor

    model = net()

    @tf.function(reduce_retracing=True)
    def apply(batch):
        return Masked(model(batch.values), batch.mask)

    train(model, lambda: apply(Masked(x, x > 0)).values)
    concrete = tf.function(lambda batch: model(batch)).get_concrete_function(tf.TensorSpec((None, 3)))
    show(concrete(x), sorted({op.type for op in concrete.graph.get_operations()}))


def deep_recursion():
    class Deep(layers.Layer):
        def call(self, batch, depth):
            return self(batch, depth=depth - 1) if depth else batch

    model = net()
    deep = Deep()
    deep(tf.constant(x), depth=0)
    train(model, lambda: deep(model(x), depth=120), [lambda step: step])


def shared_layers_and_tied_weights():
    first = layers.Dense(2)
    tied = layers.Lambda(lambda batch: ops.matmul(batch, ops.transpose(first.kernel)), (3,))
    inputs = keras.Input((3,))
    model = keras.Model(inputs, {"once": first(inputs), "twice": first(tied(first(inputs)))})
    train(model, lambda: sum(model(x).values()))


def errors_that_are_caught():
    model = net()
    count = tf.Variable(0)
    batches = iter(tf.data.Dataset.from_tensor_slices(x).batch(3))

    @tf.function
    def step(limit):
        with tf.control_dependencies([batch := next(batches)]):
            tf.debugging.assert_less(count.assign_add(1), limit)
        return tf.reshape(model(batch), [3])

    for limit in (9, 0, 9, 9):
        try:
            show(step(tf.constant(limit)))
        except tf.errors.OpError as error:
            show(type(error).__name__, "in step" in str(error), count if limit == 0 else 0)
    try:
        model(x[:, :2])
    except ValueError:
        fit(model)


def xla_around_and_inside():
    model = net()
    inner = tf.function(model, jit_compile=True)
    train(model, lambda: inner(x))
    fit(net(), jit_compile=True)
    show("HloModule" in inner.experimental_get_compiler_ir(tf.constant(x))())
    tf.config.run_functions_eagerly(True)
    train(model, lambda: inner(x), [tf.function])


def variables_that_change_shape_or_are_made_in_the_first_call():
    model = net()
    memory = tf.Variable(tf.zeros((0, 1)), shape=(None, 1), trainable=False)
    text = tf.Variable("a")
    made = []

    def loss():
        if not made:
            made.append(tf.Variable(lambda: tf.ones(1)))
        memory.assign(tf.concat([memory, (output := model(x))[:1]], 0))
        text.assign(text + "b")
        return output * made[0]

    train(model, loss, [tf.function, tf.function])
    show(memory, text)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
