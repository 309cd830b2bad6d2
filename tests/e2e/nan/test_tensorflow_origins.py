import numpy as np
import pytest

START = """
import keras, numpy as np, tensorflow as tf
from keras import layers, ops
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x, y = rng.normal(size=(80, 4)).astype("float32"), rng.normal(size=(80, 1)).astype("float32")
found["weights"] = lambda: model.trainable_weights
log = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: print(logs["loss"]))
fit = lambda: model.fit(x, y, batch_size=8, shuffle=False, verbose=0, callbacks=[log])
"""
ROOT_LAYER = """
class Root(layers.Layer):
    def call(self, x):
        return ops.sqrt(x + 50)  # origin
x[43] = -100
model = keras.Sequential([keras.Input((4,)), Root(), layers.Dense(8), layers.BatchNormalization(),
                          layers.Dropout(0.3), layers.Dense(1)])
"""
DENSE = "model = keras.Sequential([keras.Input((4,)), layers.Dense(8, 'tanh'), layers.Dense(1)])"
DECORATORS = ["lambda f: f", "tf.function", "tf.function(jit_compile=True)"]


def custom_loop(decorator, loss):
    return f"""
optimizer = keras.optimizers.Adam(0.01)
@({decorator})
def train(batch):
    with tf.GradientTape() as tape:
        loss = {loss}
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss
for step in range(10):
    print(float(train(tf.constant(x[step * 8 : step * 8 + 8]))))
"""


@pytest.mark.parametrize(
    "options",
    ["", "jit_compile=True", "run_eagerly=True", "steps_per_execution=4", "steps_per_execution=2, jit_compile=True"],
)
def test_a_fault_in_a_layer_is_found_however_fit_is_compiled(check, options):
    report = check(
        "tensorflow", START, ROOT_LAYER, f"model.compile('adam', 'mse', {options}); fit()",
        step=5, phase="forward", op="Sqrt", cause="square root of a negative number: 4 of 32",
    )  # fmt: skip
    assert report["reached"] == "loss"


def test_the_origins_inputs_are_saved_beside_the_report(check, tmp_path):
    check("tensorflow", START, ROOT_LAYER, "model.compile('sgd', 'mse'); fit()", step=5, phase="forward")
    arrays = np.load(tmp_path / "report.npz")
    assert arrays["input0"][3].tolist() == [-50] * 4
    assert np.isnan(arrays["output"]).sum() == 4


@pytest.mark.parametrize("spoil", ["x[26, 1] = np.nan", "x[26, 1] = np.inf", "y[26] = np.nan"])
def test_bad_data_is_an_input_fault(check, spoil):
    model = DENSE.replace(", 'tanh'", "")
    check(
        "tensorflow",
        START,
        model,
        spoil,
        "model.compile('sgd', 'mse'); fit()",
        step=3,
        phase="input",
        cause="already held 1",
    )


def test_exploding_updates_are_caught_where_they_overflow(check, warm, script):
    pieces = START, DENSE.replace(", 'tanh'", ""), "model.compile(keras.optimizers.SGD(50.0), 'mse'); fit()"
    losses = [float(line) for line in warm("tensorflow", script("found = {}", *pieces)).finish().split()]
    check("tensorflow", *pieces, step=int(np.argmin(np.isfinite(losses))), phase="forward", cause="overflows float32")


def test_a_label_out_of_range_which_only_xla_lets_pass_is_named(check):
    source = """
    y = rng.integers(3, size=80); y[35] = 7
    model = keras.Sequential([keras.Input((4,)), layers.Dropout(0.5), layers.Dense(3)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=True)
    fit()
    """
    check("tensorflow", START, source, step=4, phase="forward", cause="1 of 8 labels are outside 0 to 2")


def test_a_nan_that_no_plain_kernel_gives_is_taken_from_xla(check):
    source = """
    x[:] = 1; x[20] = 0
    def ratio(batch):
        return tf.raw_ops.SqrtGrad(y=batch, dy=batch)  # origin
    """
    loop = custom_loop(DECORATORS[2], "tf.reduce_mean(model(ratio(batch)))")
    check("tensorflow", START, DENSE, source, loop, step=2, phase="forward", cause="4 of 32 divisors are 0")


@pytest.mark.parametrize("decorator", DECORATORS)
def test_a_backward_fault_names_the_forward_line(check, decorator):
    source = """
    x[16:24] = 0
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, use_bias=False)])
    def length(z):
        squares = tf.reduce_sum(z * z, -1)
        return tf.sqrt(squares)  # origin
    """
    loop = custom_loop(decorator, "tf.reduce_mean(length(model(batch)))")
    report = check("tensorflow", START, source, loop, step=2, phase="backward", op="Sqrt", cause="infinite at 0")
    assert report["reached"].endswith("kernel.grad")


@pytest.mark.parametrize("decorator", DECORATORS)
def test_a_fault_inside_a_loop_and_a_conditional_is_found(check, decorator):
    source = """
    x[33, 0] = 1000
    def unrolled(z, batch):
        for i in tf.range(3):
            if i == 2:
                z = z * tf.exp(batch[:, :1])  # origin
            else:
                z = tf.tanh(z)
        return z
    """
    loop = custom_loop(decorator, "tf.reduce_mean(unrolled(model(batch), batch)) * 1e-3")
    check("tensorflow", START, DENSE, source, loop, step=4, phase="forward", op="Exp", cause="exp overflows float32")


def test_a_backward_fault_inside_a_graph_loop_names_the_forward_line(check):
    source = """
    x[16:24] = 0
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, use_bias=False)])
    def unrolled(z):
        for i in tf.range(2):
            z = z * z
            z = tf.sqrt(z)  # origin
        return z
    """
    check(
        "tensorflow",
        START,
        source,
        custom_loop("tf.function", "tf.reduce_sum(unrolled(model(batch)))"),
        step=2,
        phase="backward",
    )


def test_a_whole_training_loop_inside_one_function_is_counted_step_by_step(check):
    source = """
    optimizer = keras.optimizers.SGD(0.01)
    optimizer.build(model.trainable_weights)
    @tf.function
    def epoch(data):
        for batch in data:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(batch, training=True) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    epoch(tf.data.Dataset.from_tensor_slices(x).batch(8))
    """
    check("tensorflow", START, ROOT_LAYER, source, step=5, phase="forward")


@pytest.mark.parametrize("options", ["", "run_eagerly=True", "jit_compile=True"])
def test_a_fault_in_the_optimizer_says_that_the_weights_are_changed(check, options):
    source = f"""
    class Normalized(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, learning_rate * gradient / ops.abs(gradient))  # origin
    x[24:32, 2] = 0
    model.compile(Normalized(0.01), "mse", {options}); fit()
    """
    check("tensorflow", START, DENSE, source, step=3, phase="optimizer", cause="division of 0 by 0")


@pytest.mark.parametrize(
    "compiled", ["forward = tf.function(forward)", "gradients = tf.function(gradients)", "update = tf.function(update)",
                 "gradients, update = tf.function(gradients), tf.function(update)"],
)  # fmt: skip
def test_a_step_that_is_only_partly_compiled_is_traced_across_the_parts(check, compiled):
    source = f"""
    optimizer = keras.optimizers.Adam()
    def forward(batch):
        return model(batch, training=True)
    def gradients(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(forward(batch) ** 2)
        return tape.gradient(loss, model.trainable_weights)
    def update(grads):
        optimizer.apply_gradients(zip(grads, model.trainable_weights))
    {compiled}
    for step in range(10):
        update(gradients(tf.constant(x[step * 8 : step * 8 + 8])))
    """
    check("tensorflow", START, ROOT_LAYER, source, step=5, phase="forward", op="Sqrt")


@pytest.mark.parametrize("decorator", DECORATORS[:2])
def test_plain_variables_updated_by_hand_are_guarded(check, decorator):
    source = f"""
    import tb_debugger_plugin as tbdbg
    w = tf.Variable([1.0, 2.0], name="w")
    found["weights"] = lambda: [w]
    @({decorator})
    def train(count):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(w * w) / count  # origin
        w.assign_sub(0.01 * tape.gradient(loss, w))
    for step in range(6):
        train(tf.constant(3.0 - step))
        tbdbg.step()
    """
    check("tensorflow", START, source, step=3, phase="forward", cause="division by 0")


@pytest.mark.parametrize("decorator", DECORATORS[:2])
def test_a_hand_written_update_is_the_optimizer_phase(check, decorator):
    source = f"""
@({decorator})
def train(step):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x) ** 2)
    for weight, gradient in zip(model.weights, tape.gradient(loss, model.weights)):
        change = 0.01 * gradient / (step - 3)  # origin
        weight.assign_sub(change)
for step in range(10):
    train(tf.constant(float(step)))
"""
    check("tensorflow", START, DENSE, source, step=3, phase="optimizer", op="RealDiv")


@pytest.mark.parametrize(
    ("options", "wiring", "phase"),
    [
        ("", "ops.log(squares)", "forward"),
        ("", "ops.sqrt(squares)", "backward"),
        ("run_eagerly=True", "ops.sqrt(squares)", "backward"),
        ("", "layers.Activation('exponential')(100 - 1e12 * squares)", "forward"),
    ],
)
def test_an_op_of_a_functional_model_is_blamed_on_the_line_that_wired_it(check, options, wiring, phase):
    source = f"""
x[43] = 0
inputs = keras.Input((4,))
squares = ops.sum(layers.Dense(8, use_bias=False)(inputs) ** 2, -1, keepdims=True)
outputs = {wiring}  # origin
model = keras.Model(inputs, outputs)
model.compile("sgd", "mse", {options})
fit()
"""
    check("tensorflow", START, source, step=5, phase=phase)


def test_an_eager_loop_over_bare_variables_counts_backward_passes(check):
    source = """
weight = tf.Variable(tf.ones((4, 1)))
found["weights"] = lambda: [weight]
x[6] = 0
for step in range(10):
    with tf.GradientTape() as tape:
        loss = tf.sqrt(tf.abs(x[step : step + 1] @ weight))  # origin
    weight.assign_sub(0.01 * tape.gradient(loss, weight))
"""
    check("tensorflow", START, source, step=6, phase="backward", op="Sqrt")


def test_the_second_model_of_a_gan_is_guarded_too(check):
    source = """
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
    y[:] = 1; y[50] = 0
    model = Gan(); model.compile(); fit()
    """
    check("tensorflow", START, source, step=6, phase="forward")


def test_a_fully_masked_row_is_blamed_and_not_its_mask(check):
    source = """
    x[:, 0] = 1; x[20] = -1
    def attend(z, batch):
        scores = tf.where(batch > 0, z, -np.inf)
        return tf.nn.softmax(scores)  # origin
    """
    loop = custom_loop("lambda f: f", "tf.reduce_mean(attend(model(batch), batch) ** 2)")
    check("tensorflow", START, DENSE, source, loop, step=2, phase="forward", cause="1 of 8 rows are all -Inf")


def test_mixed_precision_still_catches_a_bad_loss(check):
    start = "keras.mixed_precision.set_global_policy('mixed_float16')"
    check("tensorflow", START, start, ROOT_LAYER, "model.compile('adam', 'mse'); fit()", step=5, phase="forward")


def test_a_fault_behind_an_embedding_and_an_lstm_is_found(check):
    source = """
    x = rng.integers(20, size=(80, 5)); y = np.abs(y) + 1; y[18] = 0
    model = keras.Sequential([keras.Input((5,), dtype="int32"), layers.Embedding(20, 4), layers.LSTM(4),
                              layers.Dense(1)])
    def relative_error(target, prediction):
        return ops.square(prediction / target - 1)  # origin
    model.compile("adam", relative_error); fit()
    """
    check("tensorflow", START, source, step=2, phase="forward", cause="1 of 8 divisors are 0")


def test_a_replay_that_cannot_reproduce_the_fault_says_so(check):
    source = """
    calls = iter(range(3, -10, -1))
    def divide(z):
        for _ in tf.range(1):
            z = z / tf.ensure_shape(tf.numpy_function(lambda: np.float32(next(calls)), [], tf.float32), [])
        return z
    """
    loop = custom_loop("tf.function", "tf.reduce_mean(divide(model(batch)))")
    check("tensorflow", START, DENSE, source, loop, step=3, phase="forward", caveat="could not be run again")


def test_mirrored_replicas_are_guarded(check):
    start = """
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    tf.distribute.experimental_set_strategy(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))
    """
    source = ROOT_LAYER.replace("x[43]", "x[46]")
    check("tensorflow", START, start, source, "model.compile('adam', 'mse'); fit()", step=5, phase="forward", op="Sqrt")


@pytest.mark.parametrize(
    "pieces",
    [
        [
            "keras.mixed_precision.set_global_policy('mixed_float16'); y *= 30",
            DENSE,
            "model.compile('adam', 'mse'); fit()",
        ],
        [DENSE, custom_loop("tf.function", "tf.reduce_mean(model(batch + tf.random.normal((8, 4))))")],
        [DENSE, custom_loop("lambda f: f", "(tf.math.log(-batch), tf.reduce_mean(model(batch)))[1]")],
        [
            DENSE,
            custom_loop(DECORATORS[2], "tf.reduce_sum(tf.nn.softmax(model(batch) * x[0] + [0, 0, 0, -np.inf]) ** 2)"),
        ],
    ],
    ids=["loss scaler overflows", "seeded draws", "a NaN that reaches nothing", "a mask under XLA"],
)
def test_a_healthy_run_raises_no_alarm_and_keeps_its_losses(check_healthy, pieces):
    checked, plain = check_healthy("tensorflow", START, *pieces)
    np.testing.assert_allclose(np.array(checked.split(), float), np.array(plain.split(), float), rtol=1e-4)


RELATIVE = """
def relative(target, prediction):
    return ops.mean(ops.abs(prediction - target) / ops.abs(target), axis=-1)  # origin
"""
EAGER_LOOP = """
optimizer = keras.optimizers.Adam(0.01)
for step in range(10):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x[step * 8 : step * 8 + 8], training=True))
    {}
    gradients = tape.gradient(loss, model.trainable_weights)
    {}
    optimizer.apply(gradients, model.trainable_weights)
"""
PLAIN_ROOT = ROOT_LAYER.replace(" layers.BatchNormalization(),", "")


@pytest.mark.parametrize(
    ("framework", "options"),
    [("tensorflow", ""), ("tensorflow", "jit_compile=True"), ("tensorflow", "run_eagerly=True"), ("keras-torch", "")],
)
def test_a_validation_loss_is_a_finding_with_a_count(check_quietly, framework, options):
    source = f"""
    y[[60, 79]] = 0
    model.compile("adam", relative, {options})
    model.fit(x, y, batch_size=8, epochs=2, validation_split=0.4, shuffle=False, verbose=0)
    """
    start = START.replace(", tensorflow as tf", "")
    (finding,) = check_quietly(framework, start, DENSE, RELATIVE, source)["findings"]
    assert (finding["step"], finding["count"]) == (6, 4) and "division by 0" in finding["text"]


@pytest.mark.parametrize("when", [("if np.isnan(loss): continue", ""), ("", "if tf.math.is_nan(loss): continue")])
def test_a_batch_that_an_eager_loop_skips_is_a_finding(check_quietly, when):
    (finding,) = check_quietly("tensorflow", START, PLAIN_ROOT, EAGER_LOOP.format(*when))["findings"]
    assert (finding["step"], finding["count"]) == (5, 1)


def test_a_batch_that_a_function_skips_is_a_finding(check_quietly):
    loop = custom_loop("tf.function", "tf.reduce_mean(model(batch))").replace(
        "    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)",
        "    gradients = tape.gradient(loss, model.trainable_weights)\n"
        "    if tf.math.is_finite(loss):\n        optimizer.apply(gradients, model.trainable_weights)",
    )
    build = loop.replace("@(", "optimizer.build(model.trainable_weights)\n@(")
    assert [each["count"] for each in check_quietly("tensorflow", START, PLAIN_ROOT, build)["findings"]] == [1]


@pytest.mark.parametrize(
    "loop",
    [
        EAGER_LOOP.format("if np.isnan(loss): raise SystemExit(1)", ""),
        EAGER_LOOP.format("tf.debugging.check_numerics(loss, 'loss')", ""),
        custom_loop("tf.function", "tf.debugging.check_numerics(tf.reduce_mean(model(batch)), 'loss')"),
    ],
    ids=["an exit", "a check", "a check in a function"],
)
def test_a_program_that_dies_of_a_nan_has_a_fault(check, loop):
    check("tensorflow", START, PLAIN_ROOT, loop, step=5, phase="forward", op="Sqrt")


@pytest.mark.parametrize("options", ["", "run_eagerly=True"])
def test_a_loss_scaler_stops_being_an_excuse_once_its_scale_is_spent(check, options):
    source = f"""
    def length(target, prediction):
        return ops.sqrt(ops.square(prediction - prediction))  # origin
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=64.0), length, {options})
    fit()
    """
    skipped = 7 if options else 6  # A compiled step has lowered the scale already when it is looked at.
    check("tensorflow", START, DENSE, source, step=skipped - 1, phase="backward", cause=f"has skipped {skipped} steps")


@pytest.mark.parametrize("stages", ["", ".shuffle(1)", ".map(lambda rows, target: (rows * 2, target))"])
def test_a_fault_in_a_map_function_names_its_line(check, stages):
    source = f"""
    x = abs(x); x[43, 1] = 0
    def prepare(rows, target):
        return tf.math.log(rows), target  # origin
    data = tf.data.Dataset.from_tensor_slices((x, y)).map(prepare, num_parallel_calls=2){stages}.batch(8).prefetch(2)
    model.compile("sgd", "mse")
    model.fit(data, verbose=0)
    """
    caveat = "another element" if "map" in stages else None
    model = DENSE.replace(", 'tanh'", "")
    report = check("tensorflow", START, model, source, step=5, phase="input", op="Log", caveat=caveat)
    assert report["examples"] == [{"row": 3, "index": None, "part": 0}]


def test_eager_training_on_a_worker_thread_is_seen(check):
    body = EAGER_LOOP.format("", "").replace("\n", "\n    ")
    source = (
        f"def train():{body}\nimport concurrent.futures as pools; pools.ThreadPoolExecutor().submit(train).result()"
    )
    check("tensorflow", START, PLAIN_ROOT, source, step=5, phase="forward", op="Sqrt")


def test_a_batch_that_another_thread_prepared_is_followed_there(check):
    source = """
    from concurrent.futures import ThreadPoolExecutor
    x = abs(x); x[43, 1] = 0
    prepare = lambda step: tf.math.log(x[step * 8 : step * 8 + 8])  # origin
    batches = list(ThreadPoolExecutor(1).map(prepare, range(10)))
    """
    loop = EAGER_LOOP.format("", "").replace("x[step * 8 : step * 8 + 8]", "batches[step]")
    check("tensorflow", START, DENSE.replace(", 'tanh'", ""), source, loop, step=5, phase="forward", op="Log")


def test_an_inf_that_enters_batch_norm_is_blamed_on_the_op_that_made_it(check):
    source = """
    x = abs(x); x[43, 1] = 0
    logarithm = layers.Lambda(lambda rows: ops.log(rows))  # origin
    model = keras.Sequential([keras.Input((4,)), logarithm, layers.BatchNormalization(), layers.Dense(1)])
    model.compile("sgd", "mse"); fit()
    """
    check("tensorflow", START, source, step=5, phase="forward", op="Log")


@pytest.mark.parametrize("is_trainable", [False, True])
def test_a_nan_that_a_weight_came_with_names_the_weight_and_the_row(check, is_trainable):
    source = f"""
    table = np.ones((80, 4), "float32"); table[43, 1] = np.nan
    embedding = layers.Embedding(80, 4, weights=[table], trainable={is_trainable}, name="words")
    model = keras.Sequential([keras.Input((), dtype="int32"), embedding, layers.Dense(1)])
    x = np.arange(80)
    model.compile("adam", "mse"); fit()
    """
    cause = "words/embeddings already held 1 NaN among 320 elements, in row 43"
    check("tensorflow", START, source, step=5, phase="input", cause=cause)


def test_divergence_is_named(check):
    source = (
        "model = keras.Sequential([keras.Input((4,)), layers.Dense(1)]); x *= 300\nmodel.compile('sgd', 'mse'); fit()"
    )
    report = check("tensorflow", START, source, step=6, phase="forward", cause="Training has diverged")
    assert "learning rate" in report["remedy"]


def test_a_batch_that_is_skipped_ahead_of_the_model_is_a_finding(check_quietly):
    test = """
    batch = tf.math.log(x[step * 8 : step * 8 + 8] + 50)  # origin
    if tf.reduce_any(tf.math.is_nan(batch)):
        continue
    with"""
    loop = EAGER_LOOP.format("", "").replace("\n    with", test)
    assert len(check_quietly("tensorflow", START, DENSE, "x[43] = -100", loop)["findings"]) == 1
