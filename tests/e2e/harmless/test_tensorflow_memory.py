"""The TensorFlow and Keras adapters hold only so much memory, and only for so long."""

import json

import numpy as np
import pytest
from flavours import FLAVOURS, expected

START = """
import gc, json, weakref
import keras, numpy as np
from keras import layers
x, y = np.ones((8, 3), "float32"), np.ones((8, 1), "float32")
"""
FIT_TRIAL = """
def trial():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, name="hidden"), layers.BatchNormalization(),
                              layers.Dropout(0.1), layers.Dense(1)])
    model.compile("adam", "mse", {})
    model.fit(x, y, 4, validation_data=(x, y), verbose=0)
    model.predict(x, verbose=0)
    return [model, *(each.value for each in model.variables + model.optimizer.variables)]
"""
FUNCTION_TRIAL = """
import tensorflow as tf, tb_debugger_plugin as tbdbg
def trial():
    weight = tf.Variable(tf.ones((3, 1)))
    @tf.function
    def train():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tbdbg.watch("hidden", x @ weight + tf.random.normal((8, 1), seed=1)))
        weight.assign_sub(tape.gradient(loss, weight))
    train(), train()
    return [weight]
"""
# TensorFlow frees a variable's memory with its handle. The last trial may be held until another step begins.
SWEEP = """
watch = lambda items: [weakref.ref(getattr(each, "handle", each)) for each in items]
trials = [watch(trial()) for _ in range(3)]
for _ in range(3):
    gc.collect()
print(json.dumps([sum(each() is not None for each in references) for references in trials[:-1]]))
"""
TRIALS = {
    "fit": ("tensorflow", FIT_TRIAL.format("")),
    "eager": ("tensorflow", FIT_TRIAL.format("run_eagerly=True")),
    "function": ("tensorflow", FUNCTION_TRIAL),
    "torch": ("keras-torch", FIT_TRIAL.format("")),
}


@pytest.mark.parametrize("mode", ["idle", "check", "breakpoint"])
@pytest.mark.parametrize("trial", TRIALS)
def test_a_sweep_keeps_no_earlier_model(request, warm, script, trial, mode):
    framework, source = TRIALS[trial]
    if mode == "check":
        program = warm(framework, "tb-debugger", "check", script(START, source, SWEEP))
    else:
        board, program = (
            request.getfixturevalue("board"),
            request.getfixturevalue("debug")(framework, START, source, SWEEP),
        )
        board.next_stop()
        if mode == "breakpoint":
            board.break_at("hidden", condition="step < 0")
        board.command("continue")
    # Keras 3.10 keeps every model that it has fitted in a graph, with the debugger or without.
    assert program.result() == [0, 0] or program.result() == warm(framework, script(START, source, SWEEP)).result()


PEAK = """
import atexit, resource, tensorflow as tf
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
"""
# The second of two CPUs stands in for an accelerator.
ACCELERATOR = """
import tensorflow as tf
from tb_debugger_plugin.adapters.tensorflow import devices, private
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
devices.is_accelerator = lambda device: device.endswith("CPU:1")
tf.device("CPU:1").__enter__()
"""
# Its 160 intermediates take 8 MiB each, and the backward pass needs none of them.
LONG_CHAIN = """
weight = tf.Variable(1.0)
@({decorator})
def train(batch):
    with tf.GradientTape() as tape:
        z = tf.sqrt(batch)  # origin
        for _ in range(80):
            z = tf.sin(z) + 1
        loss = tf.reduce_mean(z) * weight
    weight.assign_sub(tape.gradient(loss, weight))
batch = tf.ones((1 << 20, 2))
before = peak()
atexit.register(lambda: print(peak() - before))
train(batch), train(batch), train(-batch)
"""


@pytest.mark.parametrize("decorator", ["lambda f: f", "tf.function", "tf.function(jit_compile=True)"])
def test_finding_an_origin_does_not_keep_every_intermediate(warm, script, tmp_path, decorator):
    path = script(PEAK, LONG_CHAIN.format(decorator=decorator))
    growth = int(warm("tensorflow", "tb-debugger", "check", "--report", "report.json", path).finish(3))
    report = json.loads((tmp_path / "report.json").read_text())
    assert path.read_text().splitlines()[report["origin"]["line"] - 1].endswith("# origin")
    assert report["caveat"] is None and np.isnan(np.load(tmp_path / "report.npz")["output"]).all()
    assert growth < 640


def test_an_eager_step_that_has_shed_its_tensors_still_has_breakpoints_and_restores_its_averages(board, debug):
    source = """
    from tb_debugger_plugin.adapters.tensorflow import devices
    devices.JOURNAL_BYTES = 0
    model = keras.Sequential([keras.Input((3,)), layers.Dense(512, name="hidden"), layers.BatchNormalization(),
                              layers.Lambda(lambda z: z + 1, name="shift"), layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    x[5] = np.nan
    model.fit(x, y, 4, shuffle=False, verbose=0)
    print(json.dumps(all(np.isfinite(each).all() for each in model.get_weights())))
    """
    program = debug("tensorflow", START, source)
    board.next_stop()
    assert board.go("to_tensor", tensors=["shift.grad"])["step"] == 0
    assert board.go("until_nonfinite")["origin"]["chain"][0]["phase"] == "input"
    board.command("continue")
    assert program.result() is True


def test_a_replay_says_when_it_cannot_show_every_tensor(board, debug):
    flavour = FLAVOURS["keras-fit"]
    bound = "from tb_debugger_plugin.adapters.tensorflow.origins import replay\nreplay._SHOWN_BYTES = 150"
    debug("tensorflow", bound, flavour.source, flags=["--no-wait", "--break-on=nonfinite"], arguments=["bad=4"])
    board.next_stop()
    assert np.isnan(board.value("root")).sum() == 1 and not board.history("hidden")
    assert "too large to keep them all" in board.state()["program"]["notices"][0]
    board.go("next_step")
    assert not board.state()["program"]["notices"]


def test_a_condition_on_the_loss_sends_only_the_loss_to_the_host_and_its_stop_shows_the_rest(board, debug):
    counting = """
    import atexit, json, numpy as np
    from tensorflow.python.ops import script_ops
    calls, sizes, call, view = [], [], script_ops.FuncRegistry.__call__, private.host_view
    def count(registry, token, device, args):
        calls.append(token)
        sizes.extend(each.size for each in args if isinstance(each, np.ndarray))
        return call(registry, token, device, args)
    script_ops.FuncRegistry.__call__ = count
    private.host_view = lambda tensor: sizes.append(tensor.shape.num_elements()) or view(tensor)
    """
    source = FLAVOURS["keras-fit"].source.replace(
        "        self.model.reset_metrics()",
        "        self.model.reset_metrics()\n"
        "        print('step', batch, len(calls), max(sizes, default=0)), calls.clear(), sizes.clear()",
    )
    program = debug("tensorflow", ACCELERATOR, counting, source)
    board.next_stop()
    board.break_at("loss", condition="step == 3 and loss > 0")
    assert board.go("continue")["step"] == 3
    assert program.wait_for("step 2").split()[2:] == ["2", "1"]
    steps, weight = expected()
    np.testing.assert_allclose(board.value("hidden"), steps[3]["hidden"], rtol=1e-3)
    assert board.go("to_tensor", tensors=["hidden.grad"])["step"] == 3
    np.testing.assert_allclose(board.value("hidden.grad"), steps[3]["hidden.grad"], rtol=1e-3)
    np.testing.assert_allclose(board.value("hidden/kernel"), steps[3]["weight"], rtol=1e-3)
    board.command("continue")
    np.testing.assert_allclose(program.result()["weight"], weight, rtol=1e-3)


@pytest.mark.parametrize("place", ["", ACCELERATOR], ids=["host", "accelerator"])
def test_measuring_a_tensor_takes_at_most_a_quarter_of_its_size(warm, script, place):
    source = """
    from tb_debugger_plugin.adapters.tensorflow import private
    from tb_debugger_plugin.adapters.tensorflow.values import TensorValue
    from tb_debugger_plugin.agent.values import Value
    from msgspec.structs import astuple
    import ctypes
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # Each temporary is then mapped by itself, and unmapped when freed.
    row = np.random.default_rng(0).normal(3, size=1 << 16)
    def measure(value, clean):
        return [*astuple(value.summary())[:-1], value.flaws().nan, clean.is_finite(), clean.norm(),
                clean.norm(clean), clean.equals(clean)]
    tensors = lambda count: [tf.tile(tf.constant(each, tf.bfloat16), [count]) for each in (spoilt, row)]
    spoilt = np.concatenate([row[3:], [np.nan, -np.inf, 0]])
    small = tensors(3)
    ours, numpys = measure(*map(TensorValue, small)), measure(*(Value(each.numpy()) for each in small))
    large, read, view = tensors(1024), [0], private.host_view
    private.host_view = lambda tensor: read.append(tensor.shape.num_elements()) or view(tensor)
    before = peak()
    measure(*map(TensorValue, large))
    print(json.dumps([ours, numpys, peak() - before, max(read)]))
    """
    ours, numpys, growth, read = warm("tensorflow", script(START, PEAK, place, source)).result()
    assert ours == pytest.approx(numpys) and ours[1:3] == [3, 3]
    assert growth <= 128 / 4
    assert not (place and read)


def test_what_is_kept_past_the_budget_goes_to_the_host(warm, script):
    source = """
    from tb_debugger_plugin.adapters.tensorflow.values import TensorValue
    devices.KEPT_BYTES = 1000
    keep = lambda: TensorValue(tf.fill([100], 2.0)).snapshot()
    kept = [keep() for _ in range(3)]
    places = [each.is_on_device for each in kept]
    del kept[0]
    print(json.dumps([*places, keep().is_on_device, kept[-1].norm()]))
    """
    assert warm("tensorflow", script(START, ACCELERATOR, source)).result() == [True, True, False, True, 20]


def test_variables_past_the_budget_are_copied_to_the_host_and_a_bad_update_is_still_taken_back(board, debug):
    bound = """
    from tb_debugger_plugin.adapters.tensorflow.origins.finder import CallRollback
    devices.VARIABLE_BYTES, take_back = 59, CallRollback.take_back
    def note(rollback):
        copies = rollback._called.earlier.values()
        print("host", [each.shape.as_list() for each in copies if each.ndim == 2 and "CPU:0" in each.backing_device])
        take_back(rollback)
    CallRollback.take_back = note
    """
    program = debug("tensorflow", ACCELERATOR, bound, FLAVOURS["keras-fit"].source, arguments=["bad=3"])
    board.next_stop()
    assert board.go("until_nonfinite")["origin"]["chain"][0]["op"] == "Sqrt"
    assert program.wait_for("host [") == "host [[3, 5]]\n"
    assert "variables to the host" in board.state()["program"]["notices"][0]
    board.command("continue")
    np.testing.assert_allclose(program.result()["weight"], expected(skip=3)[1], rtol=1e-3)
