"""These check the rows, indices and recent numbers of a Keras or TensorFlow fault against the program's own."""

from importlib.metadata import version

import numpy as np
import pytest
from keras_pieces import END, KINKED, START

FITS = """
def fit(x, y, model=None, compiling={}, optimizer="sgd", **options):
    model = model or network()
    model.compile(optimizer, "mse", **compiling)
    model.fit(x, y, batch_size=8, verbose=0, **options)

def spoiled(*indices, value=77):
    x, y = data()
    x[list(indices), 0] = value
    return x, y

def two_inputs(pack):
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    return keras.Model(pack(left, right), layers.Dense(1)(layers.Concatenate()([left, Kink()(right)])))

x, y = spoiled(29)
fault(lambda: fit(x.astype("float64"), y[:, 0], validation_split=0.2), "split")
fault(lambda: fit(*spoiled(42), shuffle=False), "short")
fault(lambda: fit(*spoiled(17, 21, value=np.nan), shuffle=False), "two")
fault(lambda: fit([x[::-1] / 2, x], y, two_inputs(lambda *both: list(both))), "list")
fault(lambda: fit({"left": x / 2, "right": x}, y, two_inputs(lambda a, b: {"left": a, "right": b})), "dict")
clean, bad_labels = data()
bad_labels[29] = np.inf
fault(lambda: fit(clean, bad_labels, compiling={"run_eagerly": True}), "label")

class Late(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)
    def call(self, x):
        self.calls.assign_add(1.0)
        return ops.log(ops.where(self.calls > 13, 77 - x[:, :1], 1.0))
late = keras.Sequential([keras.Input((4,)), Late(), layers.Dense(1)])
fault(lambda: fit(x, y, late, epochs=4, validation_data=(x[:0:-1] * 0, y[1:])), "late")
fault(lambda: fit(x, y), "shuffled")
fault(lambda: fit(x, y, optimizer=keras.optimizers.SGD(gradient_accumulation_steps=2), shuffle=False), "passes")
"""


@pytest.mark.parametrize("framework", ["tensorflow", "keras-torch"])
def test_fit_on_arrays_names_the_guilty_examples_indices(warm, script, framework):
    reports = warm(framework, script(START, KINKED, FITS, END)).result()
    found = {name: sorted(each["index"] for each in report["examples"]) for name, report in reports.items()}
    assert found == dict.fromkeys(reports, [29]) | {"short": [42], "two": [17, 21]}  # noqa: RUF024
    assert reports["passes"]["examples"] == [{"row": 5, "index": 29, "part": 1}]
    assert reports["passes"]["recent"][0]["gradient_norm"] is None
    assert reports["late"]["step"] >= 6
    assert len(reports["short"]["batch"]["input"]) == 4
    for name, key in {"shuffled": "input", "split": "input", "list": "input.1", "dict": "input.right"}.items():
        assert reports[name]["batch"][key][reports[name]["examples"][0]["row"]][0] == 77


def test_an_index_that_cannot_be_known_is_not_given(warm, script):
    source = """
    x, y = data()
    x[29, 0] = 77
    def fit(*given, **options):
        model = network()
        model.compile("sgd", "mse")
        model.fit(*given, verbose=0, shuffle=False, **options)
    fault(lambda: fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(8)), "dataset")
    fault(lambda: fit((x[at : at + 8], y[at : at + 8]) for at in range(0, 40, 8)), "generator")
    x[40], y[40] = x[29], y[29]
    fault(lambda: fit(x, y, batch_size=8), "twice")
    """
    reports = warm("tensorflow", script(START, KINKED, source, END)).result()
    for report in reports.values():
        assert report["examples"] == [{"row": 5, "index": None, "part": 0}]
        assert "place in the data set is not known" in report["examples_note"]
    assert "examples 29, 40 of the arrays" in reports["twice"]["examples_note"]


@pytest.mark.skipif(version("keras").startswith("3.10."), reason="its fit shares the batch out inside the graph")
def test_a_row_counts_through_the_shares_of_all_replicas(warm, script):
    source = """
    host = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(host, [tf.config.LogicalDeviceConfiguration()] * 2)
    x, y = data()
    x[29, 0] = 77
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = keras.Sequential([keras.Input((4,)), Kink(), layers.Dense(1)])
        model.compile("sgd", "mse")
    fault(lambda: model.fit(x, y, batch_size=8, shuffle=False, verbose=0), "mirrored")
    """
    report = warm("tensorflow", script(START, KINKED, source, END)).result()["mirrored"]
    assert report["examples"] == [{"row": 5, "index": 29, "part": 0}]
    assert report["batch"]["loaded.0"] == report["batch"]["input"] + report["batch"]["input@2"]


def test_rows_and_passes_are_found_where_shapes_do_not_show_them(warm, script):
    source = """
    x, y = data(48)
    x[37, 0] = 77
    def summed(wrap):
        weight, everything = tf.Variable(tf.ones([4, 8])), tf.constant(x)
        @wrap
        def step(rows):
            with tf.GradientTape() as tape:
                loss = tf.math.log(70 - tf.reduce_max(rows @ weight))
            weight.assign_sub(1e-3 * tape.gradient(loss, weight))
        for start in range(0, 48, 8):
            step(everything[start : start + 8])
    fault(lambda: summed(lambda step: step), "eager sum")
    fault(lambda: summed(tf.function), "graph sum")

    def accumulate(wrap):
        model, optimizer = network(), keras.optimizers.SGD()
        @wrap
        def gradients(rows, targets):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(rows, training=True) - targets))
            return tape.gradient(loss, model.trainable_weights)
        batches = iter(tf.data.Dataset.from_tensor_slices((x, y)).batch(8))
        for step in range(2):
            parts = [gradients(*next(batches)) for _ in range(3)]
            optimizer.apply([tf.add_n(each) for each in zip(*parts)], model.trainable_weights)
    fault(lambda: accumulate(lambda step: step), "eager passes")
    fault(lambda: accumulate(tf.function), "graph passes")

    def from_iterator():
        model, optimizer = network(), keras.optimizers.SGD()
        @tf.function
        def step(batches):
            rows, targets = next(batches)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(rows, training=True) - targets))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        batches = iter(tf.data.Dataset.from_tensor_slices((x, y)).batch(8))
        for _ in range(6):
            step(batches)
    fault(from_iterator, "iterator")
    """
    for name, report in warm("tensorflow", script(START, KINKED, source, END)).result().items():
        assert report["examples"] == [{"row": 5, "index": None, "part": int("passes" in name)}], name
        assert next(iter(report["batch"].values()))[5][0] == 77, name
        assert len(report["batch"]) == (1 if "sum" in name else 2), name


def test_recent_steps_have_the_programs_own_loss_norm_and_rate(warm, script):
    source = """
    x, y = data()
    x[35] = np.nan
    def train(wrap, optimizer, own, passes=1):
        model = network()
        @wrap
        def step(rows, targets):
            with tf.GradientTape() as tape:
                parts = zip(tf.split(rows, passes), tf.split(targets, passes))
                loss = sum(tf.reduce_mean(tf.square(model(a, training=True) - b)) for a, b in parts)
                scaled = optimizer.scale_loss(loss)
            gradients, rate = tape.gradient(scaled, model.trainable_weights), optimizer.learning_rate * 1
            optimizer.apply(gradients, model.trainable_weights)
            return loss, tf.linalg.global_norm(gradients) * loss / scaled, rate
        for start in range(0, 40, 8):
            own.append(list(map(float, step(tf.constant(x[start : start + 8]), tf.constant(y[start : start + 8])))))
    decay = lambda: keras.optimizers.schedules.CosineDecay(0.1, 10)
    makers = {
        "plain": lambda: keras.optimizers.Adam(0.01),
        "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(decay()), 4.0, 2),
    }
    wraps = {"eager": lambda step: step, "graph": tf.function, "xla": tf.function(jit_compile=True)}
    for name, make in makers.items():
        for how, wrap in wraps.items():
            own = []
            fault(lambda: train(wrap, make(), own), f"{name} {how}")
            results[f"{name} {how}"]["own"] = own
    """
    for name, report in warm("tensorflow", script(START, KINKED, source, END)).result().items():
        assert [each["step"] for each in report["recent"]] == [0, 1, 2, 3], name
        recent = [[each["loss"], each["gradient_norm"], each["learning_rate"]] for each in report["recent"]]
        np.testing.assert_allclose(np.array(recent, float), report["own"], rtol=1e-4, err_msg=name)


def test_an_error_inside_a_graph_names_its_op_layer_inputs_and_example(warm, script):
    source = """
    rng = np.random.default_rng(0)
    tokens, labels = rng.integers(20, size=(44, 5)), rng.integers(3, size=44)
    def fit(tokens, labels, **options):
        model = keras.Sequential([keras.Input((5,), dtype="int32"), layers.Embedding(20, 6, name="words"),
                                  layers.Dropout(0.5, name="drop"), layers.Flatten(), layers.Dense(3, name="head")],
                                 name="net")
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
        model.fit(tokens, labels, batch_size=8, shuffle=False, verbose=0)
    bad_labels, bad_tokens = labels.copy(), tokens.copy()
    bad_labels[42], bad_tokens[42, 1] = 7, 99
    stop = fault(lambda: fit(tokens, bad_labels), "label", "exception")
    flat = stop.tensors["net/drop"].reshape(4, -1)
    logits = flat @ stop.tensors["net/head/kernel"] + stop.tensors["net/head/bias"]
    assert np.allclose(logits, stop.tensors["origin.input0"], atol=1e-6)
    fault(lambda: fit(tokens, bad_labels, steps_per_execution=4), "many", "exception")
    fault(lambda: fit(bad_tokens, labels), "token", "nonfinite,exception")
    fault(lambda: fit(tokens, bad_labels, run_eagerly=True), "eager", "exception")

    class Fold(layers.Layer):
        def call(self, x):
            return ops.reshape(ops.reshape(x, (8, 4)), ops.shape(x))  # folds
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4, name="first"), Fold(name="fold"),
                              layers.Dense(1, name="last")], name="net")
    model.compile("sgd", "mse")
    fault(lambda: model.fit(*data(), batch_size=8, verbose=0), "shape", "exception")
    """
    path = script(START, source, END)
    reports = warm("tensorflow", path).result()
    for name, report in reports.items():
        assert (report["kind"], report["step"], len(report["batch"]["input"])) == ("exception", 5, 4), name
        assert len(report["batch"]["labels"]) == 4, name
    for name in ("label", "many", "token"):
        assert reports[name]["examples"] == [{"row": 2, "index": 42, "part": 0}], name
    assert reports["label"]["inputs"][0]["label"] == "input 0 of SparseSoftmaxCrossEntropyWithLogits"
    assert reports["token"]["origin"]["layer"] == "net/words"
    assert "net/head" not in reports["token"]["shapes"]
    shape = reports["shape"]
    assert shape["origin"]["layer"] == "net/fold"
    assert shape["origin"]["source"].endswith("# folds")
    assert shape["shapes"]["origin.input0"] == shape["shapes"]["net/first"] == [4, 4]
    assert "net/last" not in shape["shapes"]
    assert shape["examples"] == []
