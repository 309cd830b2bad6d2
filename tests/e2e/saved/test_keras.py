"""A saved stop of a Keras or TensorFlow job is restored in another process, and must give the job's own loss."""

import json
from importlib.metadata import version

import pytest
from keras_pieces import END, KINKED, LOOP, MODULE, START

FIT = """
class Log(keras.callbacks.Callback):
    def __init__(self):
        self.losses, self.states = [], []
    def on_train_batch_end(self, batch, logs):
        self.losses.append(float(logs["loss"]))
        self.model.reset_metrics()
        self.states.append(state_of(self.model, self.model.optimizer))

def fit(log, **options):
    x, y = data()
    x[27, 0] = 77
    model = network()
    model.compile(keras.optimizers.Adam(0.01), "mse", **options)
    model.fit(x, y, sample_weight=np.linspace(1, 2, 44), batch_size=8, shuffle=False, verbose=0, callbacks=[log])

for name, options in WAYS.items():
    if name in ("graph", "xla", "torch"):  # XLA draws other dropout masks.
        fit(plain := Log(), **options)
    fault(lambda: fit(Log(), **options), name)
    results[name]["plain"] = {"loss": plain.losses[3], "state": plain.states[2]}
"""
STATE = """
def state_of(model, optimizer):
    return [np.ravel(each.numpy()).tolist() for each in (*model.weights, *optimizer.variables)]
"""
RESTORE = """
network(), keras.optimizers.Adam()  # The next ones get other names than the saved ones had.
for name, options in WAYS.items():
    model = network(seed=5)
    model.compile(keras.optimizers.Adam(), "mse", jit_compile=name == "xla")
    batch = tbdbg.load(f"stops/{name}").restore(model, model.optimizer)
    state = state_of(model, model.optimizer)
    loss = model.train_on_batch(batch["input"], batch["labels"], batch["labels.1"])
    results[name] = {"loss": float(loss), "state": state}
"""
WAYS = {
    "tensorflow": {
        "graph": {},
        "eager": {"run_eagerly": True},
        "many": {"steps_per_execution": 2},
        "xla": {"jit_compile": True},
    },
    "keras-torch": {"torch": {}},
}


@pytest.mark.parametrize("framework", WAYS)
def test_a_stop_from_fit_gives_the_failing_loss_again(warm, script, framework):
    pieces = START, KINKED, STATE, f"WAYS = {WAYS[framework]}"
    saved = warm(framework, script(*pieces, FIT, END)).result()
    restored = warm(framework, script(*pieces, RESTORE, END)).result()
    for name, report in saved.items():
        plain = report["plain"]
        assert (report["step"], report["origin"]["phase"]) == (3, "backward"), name
        assert report["examples"] == [{"row": 3, "index": 27, "part": 0}], name
        assert report["recent"][-1]["learning_rate"] == pytest.approx(0.01), name
        assert any(key.endswith("/kernel.grad") for key in report["shapes"]), name
        outputs = {key.rpartition("/")[2].rstrip("_0123456789"): each for key, each in report["shapes"].items()}
        assert outputs["batch_normalization"] == [8, 8], name
        assert any("dropout" in key and key.endswith(".grad") for key in report["shapes"]), name
        if framework == "keras-torch":
            assert restored[name] == plain
        else:
            assert restored[name]["loss"] == pytest.approx(plain["loss"], rel=1e-4), name
            # A bias ahead of batch norm has only rounding for a gradient, which Adam blows up.
            for place, (one, other) in enumerate(zip(restored[name]["state"], plain["state"], strict=True)):
                assert place in (2, 5) or one == pytest.approx(other, rel=1e-3, abs=1e-5), (name, place)


def test_a_stop_from_a_custom_loop_gives_the_failing_loss_again(warm, script):
    ways = """
    WAYS = {f"{kind.__name__} {how}": (kind, wrap) for kind in (Net, network)
            for how, wrap in (("eager", lambda step: step), ("graph", tf.function))}
    """
    train = """
    x, y = data()
    x[27, 0] = 77
    def train(kind, wrap, losses=None):
        tf.random.get_global_generator().reset_from_seed(1)
        loop(kind(), keras.optimizers.SGD(0.01, momentum=0.9), x, y, wrap, losses)
    for name, way in WAYS.items():
        train(*way, losses := [])
        fault(lambda: train(*way), name)
        results[name]["loss"] = losses[3]
    """
    restore = """
    for name, (kind, _) in WAYS.items():
        model, optimizer = kind(seed=5), keras.optimizers.SGD(0.5, momentum=0.9)
        batch = tbdbg.load(f"stops/{name}").restore(model, optimizer)
        output = model(batch["loaded.0"]) if kind is Net else model(batch["input"], training=True)
        loss = tf.reduce_mean(tf.square(output - batch["loaded.1"]))
        results[name] = float(loss), int(optimizer.iterations), float(optimizer.learning_rate)
    """
    saved = warm("tensorflow", script(START, KINKED, MODULE, LOOP, ways, train, END)).result()
    restored = warm("tensorflow", script(START, KINKED, MODULE, ways, restore, END)).result()
    assert len(saved) == 4
    for name, report in saved.items():
        assert report["examples"] == [{"row": 3, "index": None, "part": 0}], name
        assert restored[name] == pytest.approx([report["loss"], 3, 0.01], rel=1e-4), name


def test_a_model_that_does_not_fit_is_refused_before_anything_changes(warm, script):
    source = """
    x, y = data()
    x[11] = np.nan
    def pair(width=8, name=None):
        return keras.Sequential([keras.Input((4,)), layers.Dense(width), layers.Dense(1)], name=name)
    class Both(keras.Model):
        def __init__(self):
            super().__init__()
            self.left, self.right = pair(name="left"), pair(name="right")
        def call(self, x):
            return self.left(x) * self.right(x)
    both = Both()
    both.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.02), initial_scale=8.0), "mse")
    stop = fault(lambda: both.fit(x, y, batch_size=8, shuffle=False, verbose=0), "both")

    def refusal(model, *rest, **options):
        before = [each.numpy().tolist() for each in model.variables]
        try:
            stop.restore(model, *rest, **options)
        except ValueError as error:
            assert before == [each.numpy().tolist() for each in model.variables]
            return str(error)
    built, noisy = Both(), Both()
    noisy.dropout = layers.Dropout(0.5)
    scaler = lambda inner: keras.optimizers.LossScaleOptimizer(inner)
    results = [
        refusal(pair(9)), refusal(pair()), refusal(pair(), prefix="middle"),
        refusal(keras.Sequential([layers.Dense(1)])), refusal(noisy), refusal(built, keras.optimizers.SGD()),
        refusal(built, scaler(keras.optimizers.SGD())), refusal(Net()),
    ]
    stop.restore(right := pair(), prefix="right")
    assert all(np.array_equal(*each) for each in zip(right.get_weights(), both.right.get_weights()))
    stop.restore(built, optimizer := scaler(keras.optimizers.Adam()))
    assert np.isclose(optimizer.learning_rate, 0.02) and optimizer.dynamic_scale.numpy() == 8
    assert int(optimizer.inner_optimizer.iterations) == 1
    """
    expected = [
        "is float32 [4, 9], but the saved",
        "several saved models fit this one",
        "no saved model has the prefix 'middle'",
        "has no weights yet",
        "it has 1 random generators",
        "it is SGD, but the saved one is LossScaleOptimizer",
        "the optimizer does not fit the saved one",
        "this stop holds no tf.Module",
    ]
    for text, part in zip(warm("tensorflow", script(START, MODULE, source, END)).result(), expected, strict=True):
        assert part in text


def test_a_bad_update_is_saved_with_the_state_from_before_it(warm, script):
    source = """
    for name, options in {"graph": {}, "eager": {"run_eagerly": True}}.items():
        model, states = network(), []
        model.compile(keras.optimizers.SGD(momentum=0.9), lambda y, out: 100 * (y - out) ** 2, **options)
        def spoil(batch, logs):
            if batch == 2:
                model.optimizer.learning_rate = 3e38
                states.append(state_of(model, model.optimizer))
        spoiler = keras.callbacks.LambdaCallback(on_train_batch_begin=spoil)
        stop = fault(lambda: model.fit(*data(), batch_size=8, verbose=0, callbacks=[spoiler]), name)
        assert stop.report["weights_changed"]
        stop.restore(fresh := network(1), optimizer := keras.optimizers.SGD(momentum=0.9))
        results[name] = states[0], state_of(fresh, optimizer)
    """
    for before, restored in warm("tensorflow", script(START, KINKED, STATE, source, END)).result().values():
        assert restored == before


def test_skipping_trains_on_with_clean_state_and_exiting_lets_finally_run(warm, script, tmp_path):
    source = """
    x, y = data(40)
    x[11, 1] = np.nan
    def fit(model, optimizer, x, y, **options):
        model.compile(optimizer, "mse", **options)
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    from functools import partial
    options = {}, {"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 3}
    ways = [*(partial(fit, **each) for each in options), loop, partial(loop, wrap=tf.function)]
    def trained(way, x, y):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.BatchNormalization(), layers.Dense(1)])
        way(model, optimizer := keras.optimizers.SGD(0.05, momentum=0.9), x, y)
        return np.concatenate([np.ravel(each) for each in (*model.weights, *optimizer.momentums)]).tolist()
    try:
        results = [trained(way, x, y) for way in ways]
        results.append(trained(loop, np.delete(x, range(8, 16), 0), np.delete(y, range(8, 16), 0)))
    except Exception:
        print("swallowed")
    finally:
        print("finally")
    """
    path = script(START, LOOP, source, END)
    skipping = warm("tensorflow", "tb-debugger", "check", "--on-fault", "skip", path)
    *skipped, without = json.loads(skipping.finish(3).splitlines()[-1])
    for each in skipped:
        assert each == pytest.approx(without, abs=1e-5)
    assert skipping.stderr.count("example 11 of the arrays") == 4
    assert warm("tensorflow", "tb-debugger", "check", path).finish(3) == "finally\n"
    assert json.loads((tmp_path / "tb-debugger-report.json").read_text())["examples"][0]["index"] == 11

    debugged = warm("tensorflow", "tb-debugger", "check", "--on-fault", "pdb", path)
    debugged.tell("p 'rows', len(x), all(np.isfinite(each).all() for each in model.get_weights())\nquit")
    assert "('rows', 40, True)" in debugged.finish(3)


def test_under_run_a_stop_shows_the_guilty_example(board, debug):
    source = """
    x, y = data()
    x[27, 0] = 77
    model = network()
    model.compile("sgd", "mse")
    model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    """
    debug("tensorflow", START, KINKED, source)
    board.next_stop()
    examples = board.go("until_nonfinite")["origin"]["examples"]
    assert (examples["worst_first"], examples["labels"]) == ([{"row": 3, "index": 27}], "labels")
    assert board.value(examples["tensor"])[3, 0] == 77


@pytest.mark.skipif(version("keras").startswith("3.10."), reason="its fit takes the batch inside the graph")
def test_a_run_that_was_not_armed_shows_the_example_that_made_its_graph_raise(board, debug):
    source = """
    labels = np.zeros(44, int)
    labels[37] = 5
    model = keras.Sequential([keras.Input((4,)), layers.Dense(2, "softmax", name="head")], name="net")
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(data()[0], labels, batch_size=8, shuffle=False, verbose=0)
    """
    program = debug("tensorflow", START, source)
    board.next_stop()
    board.command("continue")
    program.finish(1)
    origin = board.wait_for_status("failed")["last_stop"]["origin"]
    assert origin["examples"]["worst_first"] == [{"row": 5, "index": 37}], origin["examples"]["text"]
    assert board.value("labels")[5] == 5
