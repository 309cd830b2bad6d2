"""These TensorFlow and Keras programs are unusual but legal. Numbers are rounded, since a tap can change fusion."""

import pytest

START = """
import keras, numpy as np, tensorflow as tf
from keras import layers, ops
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x, y = rng.normal(size=(8, 3)).astype("float32"), rng.normal(size=(8, 1)).astype("float32")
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
"""
TWO_CPUS = """
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
"""

PROGRAMS = {
    "forward mode": """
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
    """,
    "jacobians": """
        model = net()
        def jacobians(batch):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(batch)
                output = model(batch)
            kernel = model.trainable_variables[0].value
            looped = tape.jacobian(output, kernel, experimental_use_pfor=False)
            return tape.jacobian(output, kernel), tape.batch_jacobian(output, batch), looped
        both_ways(jacobians, tf.constant(x[:2]))
    """,
    "gradients for each example through vectorized_map": """
        model = net()
        def gradient(row):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(row[None]) ** 2)
            return tape.gradient(loss, model.trainable_variables)
        both_ways(lambda batch: tf.vectorized_map(gradient, batch), tf.constant(x[:3]))
        show(tf.map_fn(lambda row: model(row[None]), tf.constant(x[:2])))
    """,
    "nested tapes": """
        model, batch = net(), tf.constant(x)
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
    """,
    "custom and recomputed gradients": """
        model = net()
        @tf.custom_gradient
        def rounded(z):
            return tf.round(z), lambda gradient: gradient * 2
        scale = tf.Variable(2.0)
        recomputed = tf.recompute_grad(lambda z: tf.sin(z * scale))
        train(model, lambda: rounded(model(x)) + recomputed(model(x)) + tf.grad_pass_through(tf.sign)(model(x)))
    """,
    "the profiler and summaries": """
        import tempfile
        folder = tempfile.mkdtemp(dir=".")
        model, writer = net(), tf.summary.create_file_writer(folder)
        def loss():
            with writer.as_default(), tf.profiler.experimental.Trace("loss"):
                tf.summary.write("mean", tf.reduce_mean(model(x)), step=1)
            return model(x)
        with tf.profiler.experimental.Profile(folder):
            train(model, loss)
        writer.close()
        (events,) = tf.io.gfile.glob(f"{folder}/*.v2")
        show(len(list(tf.data.TFRecordDataset(events))))
    """,
    "a SavedModel that is trained on": """
        model = net()
        model.export("exported", verbose=False)
        loaded = tf.saved_model.load("exported")
        show(loaded.serve(x), loaded.signatures["serving_default"](tf.constant(x)))
        train(loaded, lambda: loaded.serve(x))
    """,
    "conversion to TensorFlow Lite": """
        import contextlib, io
        model = net()
        train(model, lambda: model(x), [lambda step: step])
        with contextlib.redirect_stdout(io.StringIO()):
            interpreter = tf.lite.Interpreter(model_content=tf.lite.TFLiteConverter.from_keras_model(model).convert())
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x[:1])
        interpreter.invoke()
        show(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    """,
    "models that are saved, cloned, copied and pickled": """
        import copy, pickle
        model = net()
        fit(model, x, y)
        model.save("model.keras")
        clone = keras.models.clone_model(model)
        clone.set_weights(model.get_weights())
        others = keras.saving.load_model("model.keras"), clone, copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        show([each.get_weights() for each in others], others[3](x[:1]))
        tf.train.Checkpoint(model=clone).read(tf.train.Checkpoint(model=others[0]).write("checkpoint")).expect_partial()
        show(clone(x[:1]))
    """,
    "ragged and sparse tensors": """
        table, dense = layers.Embedding(5, 3), layers.Dense(1)
        model = keras.Sequential([keras.Input((3,), sparse=True), dense])
        sparse = tf.sparse.from_dense(x * (x > 0))
        train(model, lambda: model(sparse))
        table.build()
        tokens = tf.ragged.constant([[1, 2], [3], [0, 4, 4]])
        train(table, lambda: tf.reduce_sum(tf.ragged.map_flat_values(table, tokens), 1))
    """,
    "strings and lookup tables": """
        words = layers.TextVectorization(output_sequence_length=2)
        texts = tf.constant([["a b"], ["b c\\0"], ["é"], [""]])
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
    """,
    "loops, branches and a TensorArray": """
        model = net()
        def unrolled():
            rows = tf.TensorArray(tf.float32, 0, dynamic_size=True)
            for place in tf.range(3):
                row = tf.switch_case(place, [lambda: model(x), lambda: model(x) * 2], lambda: tf.ones((8, 1)))
                rows = rows.write(place, row)
            stacked = rows.stack()
            return tf.cond(tf.reduce_sum(stacked) > 0, lambda: tf.scan(tf.add, stacked), lambda: -stacked)
        train(model, unrolled)
    """,
    "a pipeline that calls a model": """
        encoder = keras.Sequential([keras.Input((3,)), layers.Dense(3)])
        def rows(start):
            return tf.data.Dataset.from_tensor_slices((x, y)).skip(start).take(3).filter(lambda row, _: row[0] < 9)
        data = tf.data.Dataset.range(2).interleave(rows, 2, num_parallel_calls=2).shuffle(6, seed=1).batch(4)
        fit(net(), data.map(lambda batch, target: (encoder(batch), target), num_parallel_calls=2).cache().prefetch(1))
        pairs = tf.TensorSpec((None, 3)), tf.TensorSpec((None, 1))
        fit(net(), tf.data.Dataset.from_generator(lambda: [(x, y), (x[:1], y[:1])], output_signature=pairs))
    """,
    "loops over data inside a function": """
        model, optimizer = net(), keras.optimizers.SGD(0.1)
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
    """,
    "Python inside a graph": """
        model, calls = net(), []
        def inside(z):
            calls.append(1)
            return model(tf.tile(z, [1, 3]))
        def loss():
            tf.print("loss", output_stream="file://printed.txt")
            noted = tf.numpy_function(lambda z: calls.append(2) or z, [tf.stop_gradient(model(x))], tf.float32)
            return tf.py_function(inside, [model(x)], tf.float32) * noted
        open("printed.txt", "w").close()
        train(model, loss)
        show(sorted(calls), open("printed.txt").read())
    """,
    "random generators": """
        model, generator = net(), tf.random.Generator.from_seed(1)
        seeds = keras.random.SeedGenerator(2)
        def loss():
            noise = generator.normal((8, 3)) + keras.random.normal((8, 3), seed=seeds) + tf.random.uniform((8, 3))
            return model(x + noise)
        train(model, loss, [lambda step: step, lambda step: lambda once=tf.function(step): [once(), once()]])
        show(generator.state, seeds.state)
    """,
    "complex numbers and doubles": """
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
    """,
    "narrow and quantized types": """
        class Narrow(layers.Layer):
            def call(self, batch):
                eight = tf.cast(batch, tf.dtypes.experimental.float8_e4m3fn)
                quantized = tf.quantization.quantize(batch, -4, 4, tf.qint8).output
                return batch, eight, quantized, tf.cast(batch, tf.uint64), batch > 0, batch[:0]
        model, narrow = net(), Narrow()
        train(model, lambda: narrow(model(x))[0])
        model.quantize("int8")
        show(model.predict(x, verbose=0))
    """,
    "MirroredStrategy": TWO_CPUS
    + """
with strategy.scope():
    fit(keras.Sequential([keras.Input((3,)), layers.BatchNormalization(synchronized=True)]), x, x, 8)
    model, optimizer = keras.Sequential([keras.Input((3,)), layers.Dense(1)]), keras.optimizers.SGD(0.1)
def step(batch):
    with tf.GradientTape() as tape:
        loss = tf.nn.compute_average_loss(model(batch)[:, 0] ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss
for batch in strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(x)):
    both_ways(lambda: strategy.reduce("SUM", strategy.run(step, (batch,)), None))
""",
    "mixed precision": """
        for policy in ("mixed_float16", "mixed_bfloat16"):
            keras.mixed_precision.set_global_policy(policy)
            model = net()
            model.compile("sgd", "mse")
            print(round(model.fit(x, y, 4, shuffle=False, verbose=0).history["loss"][0], 1))
    """,
    "recurrence with masks and state": """
        tokens = np.array([[1, 2, 0], [3, 0, 0]] * 2)
        recurrent = layers.GRU(2, stateful=True, return_sequences=True)
        model = keras.Sequential([keras.Input((3,), 2, "int32"), layers.Embedding(4, 2, mask_zero=True), recurrent,
                                  layers.TimeDistributed(layers.Dense(1))])
        fit(model, tokens, x[:4, :, None], 2)
        show(recurrent.states)
    """,
    "a GAN with its own train_step": """
        class Gan(keras.Model):
            def __init__(self):
                super().__init__()
                self.generator, self.critic = keras.Sequential([keras.Input((1,)), layers.Dense(3)]), net()
                self.optimizers, self.built = [keras.optimizers.Adam(), keras.optimizers.RMSprop()], True
            def train_step(self, data):
                for sign, part, optimizer in zip((1, -1), (self.critic, self.generator), self.optimizers):
                    with tf.GradientTape() as tape:
                        fake, real = self.critic(self.generator(data[1])), self.critic(data[0])
                        loss = tf.reduce_mean((fake * real - sign) ** 2)
                    optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
                return {"loss": loss}
        fit(Gan())
    """,
    "averaging, accumulation, constraints and several steps in a call": """
        constrained = layers.Dense(1, kernel_constraint="non_neg", activity_regularizer="l2")
        optimizer = keras.optimizers.SGD(use_ema=True, ema_overwrite_frequency=2, gradient_accumulation_steps=2)
        fit(keras.Sequential([keras.Input((3,)), constrained]), x, y, 2, optimizer=optimizer, steps_per_execution=3)
    """,
    "stateless calls": """
        model = net()
        def gradients(weights):
            with tf.GradientTape() as tape:
                tape.watch(weights)
                loss = tf.reduce_mean(model.stateless_call(weights, [], x)[0] ** 2)
            return tape.gradient(loss, weights)
        both_ways(gradients, [each * 2 for each in model.variables])
        show(model.get_weights())
    """,
    "threads that train and predict": """
        from concurrent.futures import ThreadPoolExecutor
        models, shared = [net(), net()], net()
        predict = tf.function(shared).get_concrete_function(tf.constant(x))
        def work(model):
            model.compile("sgd", "mse")
            return model.fit(x, y, 4, shuffle=False, verbose=0).history["loss"], predict(tf.constant(x))
        show(list(ThreadPoolExecutor(2).map(work, models)))
    """,
    "TensorFlow 1 graphs": """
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
    """,
    "NumPy behaviour": """
        tf.experimental.numpy.experimental_enable_numpy_behavior()
        model = net()
        train(model, lambda: (model(x).T.reshape(-1) + 1).astype("float32"))
    """,
    "extension types and concrete functions": """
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
    """,
    "deep recursion": """
        class Deep(layers.Layer):
            def call(self, batch, depth):
                return self(batch, depth=depth - 1) if depth else batch
        model, deep = net(), Deep()
        deep(tf.constant(x), depth=0)
        train(model, lambda: deep(model(x), depth=120), [lambda step: step])
    """,
    "shared layers and tied weights": """
        first = layers.Dense(2)
        tied = layers.Lambda(lambda batch: ops.matmul(batch, ops.transpose(first.kernel)), (3,))
        inputs = keras.Input((3,))
        model = keras.Model(inputs, {"once": first(inputs), "twice": first(tied(first(inputs)))})
        train(model, lambda: sum(model(x).values()))
    """,
    "errors that are caught": """
        model, count = net(), tf.Variable(0)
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
    """,
    "XLA around and inside": """
        model = net()
        inner = tf.function(model, jit_compile=True)
        train(model, lambda: inner(x))
        fit(net(), jit_compile=True)
        show("HloModule" in inner.experimental_get_compiler_ir(tf.constant(x))())
        tf.config.run_functions_eagerly(True)
        train(model, lambda: inner(x), [tf.function])
    """,
    "variables that change shape, or are made in the first call": """
        model, memory = net(), tf.Variable(tf.zeros((0, 1)), shape=(None, 1), trainable=False)
        text, made = tf.Variable("a"), []
        def loss():
            if not made:
                made.append(tf.Variable(lambda: tf.ones(1)))
            memory.assign(tf.concat([memory, (output := model(x))[:1]], 0))
            text.assign(text + "b")
            return output * made[0]
        train(model, loss, [tf.function, tf.function])
        show(memory, text)
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_the_same_in_every_mode(same_in_every_mode, name):
    same_in_every_mode("tensorflow", START, PROGRAMS[name])
