"""No accident applies a known-bad update, and no signal or broken stream leaves a program stuck at a stop."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest
from flavours import FLAVOURS, expected
from support.harness import BIN, ENVIRONMENT, PATIENCE, Refused, free_port

ARMED = ["--no-wait", "--break-on=nonfinite"]
CLEAN_WEIGHT = expected(skip=2)[1]
NUMPY = """
import numpy as np
import tb_debugger_plugin as tbdbg
"""


def assert_skipped(program):
    np.testing.assert_allclose(program.result()["weight"], CLEAN_WEIGHT, rtol=1e-3)


@pytest.mark.parametrize("name", ["torch", "keras-fit"])
def test_every_command_skips_a_bad_update_and_run_until_nan_stays_armed(board, debug, name):
    flavour = FLAVOURS[name]
    program = debug(flavour.framework, flavour.source, flags=ARMED, arguments=["bad=2", "steps=45"])
    commands = [
        lambda: board.command("until_nonfinite"),
        lambda: board.command("continue"),
        lambda: board.command("step"),
        lambda: board.command("next_step"),
        lambda: board.command("steps", steps=2),
        lambda: board.command("to_tensor", tensors=["input"]),
        lambda: board.command("until", tensors=["input"], condition={"measure": "max", "threshold": -9}),
        lambda: board.get("ack"),
    ]
    for number, command in enumerate(commands):
        if (stop := board.next_stop())["reason"] != "nonfinite":
            stop = board.go("continue")
        assert (stop["reason"], stop["step"]) == ("nonfinite", 2 + 6 * number)
        assert np.isfinite(board.value(flavour.weight)).all()
        command()
    assert np.isfinite(program.result()["weight"]).all()


@pytest.mark.parametrize("name", FLAVOURS)
def test_losing_tensorboard_at_a_nan_skips_the_update_and_prints_the_report(board, debug, name):
    program = debug(FLAVOURS[name].framework, FLAVOURS[name].source, arguments=["bad=2", "steps=10"])
    board.next_stop()
    board.go("until_nonfinite")
    board.process.kill()
    assert np.isfinite(program.result()["weight"]).all()
    assert program.stderr.count("square root of a negative number") == 1
    assert "the update is skipped" in program.stderr and "came again at step 8" in program.stderr


def test_detach_applies_the_update(board, debug):
    program = debug("torch", FLAVOURS["torch"].source, flags=ARMED, arguments=["bad=2"])
    board.next_stop()
    board.command("detach")
    assert np.isnan(program.result()["weight"]).any()


def test_an_error_in_the_diagnosis_still_skips_the_update(board, debug):
    sabotage = "import tb_debugger_plugin.agent.faults.policy as policy\npolicy.diagnose = None"
    program = debug("torch", sabotage, FLAVOURS["torch"].source, flags=ARMED, arguments=["bad=2"])
    program.expects_debugger_to_fail = True
    assert_skipped(program)


def test_skipping_restores_every_buffer_for_both_optimizers_and_the_next_nan_is_traced_afresh(board, debug):
    source = """
    import json, torch
    from torch import nn
    class Averages(nn.Module):
        def __init__(self):
            super().__init__()
            for name, value in dict(in_place=torch.zeros(2), replaced=torch.zeros(2), late=None).items():
                self.register_buffer(name, value)
            self.register_buffer("constant", torch.ones(1).expand(3))
        def forward(self, x):
            self.in_place.data.lerp_(x.detach().mean(0), 0.1)
            self.replaced = 0.9 * self.replaced + 0.1 * x.detach().mean(0)
            self.late = x.detach().mean(0) if self.late is None else self.late
            return x - self.in_place - self.replaced - self.late
    def train(steps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), Averages(), nn.BatchNorm1d(2), nn.Linear(2, 1))
        optimizers = [torch.optim.Adam(each.parameters()) for each in (model[:3], model[3])]
        for step in steps:
            x = torch.arange(8.0).reshape(4, 2) + step
            x = (x - 99 * (step % 2 == 0)).sqrt()  # origin
            model(x).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return [each.tolist() for each in model.state_dict().values() if each.is_floating_point()]
    print(json.dumps(train(range(6)) == train([1, 3, 5])))
    """
    program = debug("torch", source, flags=ARMED)
    for step in (0, 2, 4):
        stop = board.next_stop()
        assert (stop["step"], stop["text"]) == (step, "NaN born in sqrt")
        board.command("until_nonfinite")
    assert program.result() is True


@pytest.mark.parametrize("framework", ["tensorflow", "keras-torch"])
def test_skipping_in_keras_restores_moving_statistics_and_metrics(board, debug, framework):
    source = """
    import json, keras, numpy as np
    layers = [keras.layers.Lambda(keras.ops.sqrt), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    model, x = keras.Sequential([keras.Input((2,)), *layers]), np.arange(40.0).reshape(20, 2)
    x[[4, 12]] = -1
    model.compile("adam", "mse")
    history = model.fit(x, np.ones((20, 1)), 4, shuffle=False, verbose=0).history
    print(json.dumps(all(np.isfinite(each).all() for each in [*model.get_weights(), history["loss"]])))
    """
    program = debug(framework, source, flags=ARMED)
    for step in (1, 3):
        stop = board.next_stop()
        assert (stop["step"], stop["text"].lower()) == (step, "nan born in sqrt")
        board.command("until_nonfinite")
    assert program.result() is True


def test_an_eager_mirrored_step_applies_no_nan(board, debug):
    start = """
    import tensorflow as tf
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    import json, keras, numpy as np
    with strategy.scope():
        model, optimizer = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), keras.optimizers.SGD()
        optimizer.build(model.trainable_weights)
    def replica_step(divisor):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(tf.ones((2, 2)))) / divisor
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    for step in range(3):
        strategy.run(replica_step, (float(step != 1),))
    print(json.dumps(all(np.isfinite(each).all() for each in model.get_weights())))
    """
    program = debug("tensorflow", start, flags=ARMED)
    board.next_stop()
    board.process.kill()
    assert program.result() is True


@pytest.mark.parametrize("name", ["torch", "keras-fit"])
@pytest.mark.parametrize("at_a_nan", [False, True])
def test_sigterm_releases_a_program_whose_handler_only_sets_a_flag(board, debug, name, at_a_nan):
    handler = "import signal\nsignal.signal(signal.SIGTERM, lambda *_: print('flag set'))"
    program = debug(FLAVOURS[name].framework, handler, FLAVOURS[name].source, arguments=["bad=2"])
    board.next_stop()
    board.break_at("hidden", condition="step >= 2" if not at_a_nan else "step > 2")
    board.go("until_nonfinite") if at_a_nan else board.go("continue")
    program.popen.send_signal(signal.SIGTERM)
    assert_skipped(program) if at_a_nan else program.finish()
    assert "flag set" in program.stdout
    assert ("was sent SIGTERM" in program.stderr) == at_a_nan


def test_ctrl_c_at_a_pause_does_not_release_the_next_stop(board, launch, script):
    source = """
    for attempt in range(20):
        try:
            tbdbg.watch("attempt", np.array(attempt))
            tbdbg.breakpoint()
            print("released")
        except KeyboardInterrupt:
            pass
    """
    program = launch(board, "--no-wait", script(NUMPY, source))
    for attempt in range(20):
        board.next_stop()
        assert board.value("attempt") == attempt
        program.popen.send_signal(signal.SIGINT)
    assert program.finish() == ""


def test_a_pause_is_announced_with_its_place_and_reason(board, debug):
    program = debug("torch", FLAVOURS["torch"].source)
    board.next_stop()
    board.break_at("hidden", condition="step == 3")
    board.go("continue")
    assert "paused at step 3 (train.py:" in (text := program.wait_for("paused"))
    assert "Breakpoint at hidden: step == 3" in text


@pytest.fixture(params=["a full disk", "a closed pipe", "a pipe that nobody reads"])
def unwritable(request):
    reader, writer = os.pipe()
    descriptors = [writer]
    if request.param == "a full disk":
        descriptors.append(os.open("/dev/full", os.O_WRONLY))
    if request.param == "a pipe that nobody reads":
        os.set_blocking(writer, False)
        os.write(writer, bytes(1 << 20))
        os.set_blocking(writer, True)
        descriptors.insert(0, reader)
    else:
        os.close(reader)
    yield descriptors[-1]
    for each in descriptors:
        os.close(each)


def start_with(stderr, *arguments, cwd):
    environment = {**os.environ, **ENVIRONMENT, "PYTHONUNBUFFERED": ""}
    command = [BIN / "tb-debugger", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=environment, cwd=cwd)


def test_an_unwritable_stderr_neither_hangs_a_paused_job_nor_changes_its_status(board, script, tmp_path, unwritable):
    path = script(NUMPY, "tbdbg.breakpoint()\nprint('done')")
    with start_with(unwritable, "run", "--no-wait", "--address", board.address, path, cwd=tmp_path) as program:
        board.next_stop()
        board.process.kill()
        assert (program.communicate(timeout=PATIENCE)[0], program.returncode) == (b"done\n", 0)


def test_an_unwritable_stderr_loses_neither_the_report_nor_its_status(script, tmp_path, unwritable):
    with start_with(unwritable, "check", script(FLAVOURS["torch"].source), "bad=2", cwd=tmp_path) as program:
        assert program.wait(PATIENCE) == 3
    assert json.loads((tmp_path / "tb-debugger-report.json").read_text())["step"] == 2


def test_with_no_tensorboard_a_bad_update_is_skipped(warm, script):
    command = "tb-debugger", "run", f"--address=127.0.0.1:{free_port()}", *ARMED
    assert_skipped(warm("torch", *command, script(FLAVOURS["torch"].source), "bad=2"))


def test_a_program_sends_no_file_that_none_of_its_stacks_has_named(board, debug, tmp_path):
    (secret := tmp_path / "notes.py").write_text("private")
    debug("torch", FLAVOURS["torch"].source)
    board.next_stop()
    with pytest.raises(Refused, match="sent no file"):
        board.get("tab/source", file=str(secret))


@pytest.mark.parametrize("ending", ["raise ValueError('the loss is NaN')", "sys.exit(2)"])
def test_an_attached_program_that_dies_of_a_nan_reports_it_and_keeps_its_status(python, script, ending):
    source = f"""
    import sys, torch
    tbdbg.attach("127.0.0.1:{free_port()}", wait=False, break_on="nonfinite", trace_ops=False)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    if (model(torch.ones(1)) * 0).log().sum().isinf():
        {ending}
    """
    program = python(script(NUMPY, source))
    program.finish(1 if "raise" in ending else 2)
    assert "-Inf born in log (forward) at step 0" in program.stderr
