import numpy as np
import pytest
from flavours import DATA, FIT, FLAVOURS, KERAS_END, KERAS_MODEL, expected
from support.harness import BIN

START = """
import json, keras, numpy as np, tensorflow as tf
from keras import layers
import tb_debugger_plugin as tbdbg
keras.utils.set_random_seed(0)
x, y = np.random.normal(size=(24, 3)).astype("float32"), np.ones((24, 1), "float32")
model = keras.Sequential([
    keras.Input((3,)),
    layers.Dense(4, name="hidden"),  # made
    layers.Dense(1, name="head"),
], name="net")
"""


@pytest.mark.parametrize(
    ("call", "count"),
    [
        ("model.predict(x, 8, verbose=0)", "step"),
        ("model.compile('sgd', 'mse'); model.evaluate(x, y, 8, verbose=0)", "batch"),
    ],
)
def test_without_training_each_batch_is_a_step_or_with_an_optimizer_an_evaluation_batch(board, debug, call, count):
    program = debug("tensorflow", START, call)
    board.next_stop()
    board.break_at("hidden")
    stops = [board.go("continue") for _ in range(3)]
    assert [(stop[count], stop["tensor"]) for stop in stops] == [(number, "net/hidden") for number in range(3)]
    assert board.source_line(stops[0]["stack"]).endswith("# made")
    assert board.watch("hidden/kernel.shape") == "[3, 4]"
    board.command("continue")
    program.finish()


def test_steps_per_execution_is_counted_when_idle_and_taken_apart_when_asked(board, debug):
    fit = FIT.format("steps_per_execution=2").replace(
        "        self.model", "        if batch < 2: tbdbg.breakpoint()\n        self.model"
    )
    program = debug(
        "tensorflow", "import tb_debugger_plugin as tbdbg", DATA, KERAS_MODEL, fit, KERAS_END, flags=["--no-wait"]
    )
    assert board.next_stop()["step"] == 2
    board.break_at("hidden")
    steps, weight = expected()
    for step in (2, 3):
        assert board.go("continue")["step"] == step
        np.testing.assert_allclose(board.value("hidden"), steps[step]["hidden"], rtol=1e-3)
    board.command("detach")
    np.testing.assert_allclose(program.result()["weight"], weight, rtol=1e-3)


def test_a_subclassed_model_with_mixed_precision_and_an_embedding_shows_its_unscaled_loss(board, debug):
    source = """
    keras.mixed_precision.set_global_policy("mixed_float16")
    class Model(keras.Model):
        def __init__(self):
            super().__init__(name="m")
            self.table, self.out = layers.Embedding(5, 2, name="table"), layers.Dense(1, name="out")
        def call(self, tokens):
            return self.out(self.out(self.table(tokens)) * tf.ones(2, "float16"))
    model = Model()
    model.compile("adam", "mse")
    model.fit(np.array([1, 3]), np.array([[0.5], [0.5]]), verbose=0)
    """
    debug("tensorflow", START, source)
    board.next_stop()
    board.go("to_tensor", tensors=["optimizer.before_step"])
    assert board.value("m/out@2").dtype == np.float16
    assert board.value("loss") == pytest.approx(np.mean((board.value("m/out@2").astype(float) - 0.5) ** 2), rel=1e-2)
    assert board.value("m/table/embeddings.grad").any(axis=1).tolist() == [False, True, False, True, False]


def test_recurrence_attention_preprocessing_and_validation_survive_every_request_at_once(board, debug, warm, script):
    source = """
    inputs = keras.Input((4, 3))
    z = layers.Bidirectional(layers.LSTM(2, return_sequences=True), name="both")(layers.Masking()(inputs))
    z = layers.MultiHeadAttention(2, 2, dropout=0.1, name="attention")(z, z, use_causal_mask=True)
    model = keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(layers.BatchNormalization()(z))))
    model.compile(keras.optimizers.AdamW(global_clipnorm=1.0), "mse", metrics=["mae"])
    rescale = layers.Rescaling(0.5)
    data = tf.data.Dataset.from_tensor_slices((x.reshape(6, 4, 3), y[:6])).batch(2).map(lambda a, b: (rescale(a), b))
    print(json.dumps(model.fit(data, validation_data=data, epochs=3, verbose=0, shuffle=False).history["val_loss"]))
    """
    plain, program = warm("tensorflow", script(START, source)), debug("tensorflow", START, source)
    board.next_stop()
    board.get("tab/health")
    assert board.go("steps", steps=4)["step"] == 4
    assert board.value("both.grad").shape == (2, 4, 4)
    (scores,) = (name for name in board.tensors() if name.startswith("attention/softmax") and "grad" not in name)
    assert board.live_frame([scores])["frame"]["sections"][0]["picture"]["shape"] == [2, 4, 4]
    board.get("tab/health")
    board.command("until_nonfinite")
    np.testing.assert_allclose(program.result(), plain.result(), rtol=1e-3)
    assert "debugger failed" not in program.stderr


def test_watch_and_breakpoint_work_inside_graph_loops_and_gradients_stay_right(board, debug):
    source = """
    w = tf.Variable(2.0, name="w")
    @tf.function
    def train():
        with tf.GradientTape() as tape:
            z = tf.constant(1.0)
            for i in tf.range(3):
                z = tbdbg.watch("power", z * w)
                if i == 1:
                    z = tbdbg.watch("branch", z + 1)
        tbdbg.watch("half", tf.cast(z, tf.bfloat16)), tbdbg.watch("text", tf.strings.as_string(z))
        tbdbg.breakpoint()  # here
        return tape.gradient(z, w)
    print(float(train()))
    """
    program = debug("tensorflow", START, source)
    board.next_stop()
    board.break_at("power", "branch")
    seen = [(name := board.go("continue")["tensor"], float(board.value(name))) for _ in range(4)]
    assert seen == [("power", 2), ("power", 4), ("branch", 5), ("power", 10)]
    assert board.source_line(board.go("continue")["stack"]).endswith("# here")
    assert (board.value("half").dtype.name, board.value("text").item()) == ("bfloat16", b"10.000000")
    board.command("continue")
    assert program.result() == 13


def test_seeded_random_ops_go_on_with_the_same_numbers_and_python_code_is_not_run_again(board, debug, warm, script):
    source = """
    traces = []
    @tf.function
    def draw():
        traces.append(1)
        noise = tf.random.normal((2, 3)) + tf.random.uniform((2, 3)) + tf.random.truncated_normal((2, 3))
        return tf.reduce_sum(model(noise)) + tf.cast(tf.random.uniform((), 0, 1000, tf.int32), tf.float32)
    results = []
    for step in range(7):
        if step == 3:
            tbdbg.breakpoint()
        results.append(float(draw()))
    print(json.dumps([len(traces), *results]))
    """
    plain = warm("tensorflow", script(START, source))
    program = debug("tensorflow", START, source, flags=["--no-wait"])
    board.next_stop()
    board.go("to_tensor", tensors=["hidden"])
    board.command("continue")
    np.testing.assert_allclose(program.result(), plain.result(), rtol=1e-6)


def test_leaving_xla_is_announced_and_live_does_not_need_it(board, debug):
    flavour = FLAVOURS["tf-xla"]
    debug(flavour.framework, flavour.source, flags=["--no-wait", "--break-on=nonfinite"], arguments=["steps=1000000"])
    board.wait_for_status("running")
    board.live_frame(["hidden"])
    assert not board.state()["program"]["notices"]
    board.break_at("hidden")
    board.next_stop()
    assert "XLA is off" in board.state()["program"]["notices"][0]


def test_a_model_trained_before_attaching_is_seen_saves_and_is_left_unhooked(board, warm, script):
    source = f"""
    from tensorflow.python.eager import context
    model.compile("sgd", "mse")
    model.fit(x, y, verbose=0)
    methods = lambda kind: [each for each in vars(kind).values() if callable(each)]
    hooked = lambda: (tf.GradientTape.gradient, methods(keras.Operation), context.context().op_callbacks[:])
    before = hooked()
    with tbdbg.attach("{board.address}"):
        model.fit(x, y, verbose=0)
        model(x)
        model.save("model.keras")
    assert hooked() == before
    print(json.dumps(np.allclose(keras.saving.load_model("model.keras")(x), model(x))))
    """
    program = warm("tensorflow", script(START, source))
    board.next_stop()
    assert board.go("to_tensor", tensors=["hidden"])["tensor"] == "net/hidden"
    board.command("continue")
    assert program.result() is True


def test_mirrored_replicas_each_show_their_shard_and_make_one_step(board, debug):
    start = """
    import tensorflow as tf
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    tf.distribute.experimental_set_strategy(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))
    """
    program = debug("tensorflow", start, FLAVOURS["keras-fit"].source)
    board.next_stop()
    board.go("next_step")
    board.go("to_tensor", tensors=["optimizer.before_step"])
    assert board.go("next_step")["step"] == 2
    steps, weight = expected()
    np.testing.assert_allclose([*board.value("hidden"), *board.value("hidden@2")], steps[1]["hidden"], rtol=1e-3)
    board.command("until_nonfinite")
    np.testing.assert_allclose(program.result()["weight"], weight, rtol=1e-3)


def test_an_unsupported_backend_is_named_and_not_called_clean(spawn, script):
    script("from types import SimpleNamespace\nbackend = SimpleNamespace(backend=lambda: 'numpy')", name="keras.py")
    program = spawn(BIN / "tb-debugger", "check", script("import keras\nprint('trained')"))
    assert program.finish() == "trained\n"
    assert "numpy backend, which the debugger does not support" in program.stderr
    assert "not checked in full" in program.stderr


def test_the_private_api_is_where_the_adapters_expect_it(warm, script):
    source = """
    from tb_debugger_plugin.adapters.keras import private as keras_private
    from tb_debugger_plugin.adapters.tensorflow import private
    layer = model.layers[0]
    assert hasattr(keras_private.Operation, keras_private.LAYER_CALL) and layer in keras_private.children(model)
    variable = keras_private.backend_variable(keras_private.own_weights(layer)[0])
    assert private.variable_dtype(variable.handle) == tf.float32.as_datatype_enum
    @tf.function
    def square(z):
        z = z * z
        assert private.position_of(z.op) == private.tracing_graph().version
        return z
    assert private.host_view(square(tf.constant(3.0))) == 9 and len(private.traces_of(square)) == 1
    assert private.run_op("Neg", [tf.constant(1.0)], ["T", 1], 1)[0] == -1
    assert private.gradient_registry.lookup("Neg") and private.op_definition("PyFunc").is_stateful
    assert private.learning_rate_of(optimizer := keras.optimizers.SGD(0.5))[0] is keras_private.rate_variable(optimizer)
    keras.random.normal(()), tf.random.get_global_generator()
    assert keras_private.global_seed_states() and private.global_generator()
    print("true")
    """
    assert warm("tensorflow", script(START, source)).result() is True
