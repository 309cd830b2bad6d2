"""No accident applies a known-bad update, and no signal or broken stream leaves a program stuck at a stop."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest
from support.flavours import FLAVOURS, expected
from support.harness import BIN, ENVIRONMENT, PATIENCE, PROGRAMS, Refused, free_port

ARMED = ["--no-wait", "--break-on=nonfinite"]
CLEAN_WEIGHT = expected(skip=2)[1]


def assert_skipped(program):
    np.testing.assert_allclose(program.result()["weight"], CLEAN_WEIGHT, rtol=1e-3)


@pytest.mark.parametrize("name", ["torch", "keras-fit"])
def test_every_command_skips_a_bad_update_and_run_until_nan_stays_armed(board, debug, name):
    flavour = FLAVOURS[name]
    program = debug(flavour.framework, flavour.path, flags=ARMED, arguments=["bad=2", "steps=45"])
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
    program = debug(FLAVOURS[name].framework, FLAVOURS[name].path, arguments=["bad=2", "steps=10"])
    board.next_stop()
    board.go("until_nonfinite")
    board.process.kill()
    assert np.isfinite(program.result()["weight"]).all()
    assert program.stderr.count("square root of a negative number") == 1
    assert "the update is skipped" in program.stderr and "came again at step 8" in program.stderr


def test_detach_applies_the_update(board, debug):
    program = debug("torch", FLAVOURS["torch"].path, flags=ARMED, arguments=["bad=2"])
    board.next_stop()
    board.command("detach")
    assert np.isnan(program.result()["weight"]).any()


def test_an_error_in_the_diagnosis_still_stops_and_skips_the_update(board, debug):
    sabotage = "import tb_debugger_plugin.agent.faults.policy as policy\npolicy.diagnose = None"
    program = debug("torch", sabotage, FLAVOURS["torch"].statement, flags=ARMED, arguments=["bad=2"])
    program.expects_debugger_to_fail = True
    stop = board.next_stop()
    assert (stop["step"], stop["text"]) == (2, "NaN or Inf born in an unknown op")
    board.command("until_nonfinite")
    assert_skipped(program)


def test_skipping_restores_every_buffer_for_both_optimizers_and_the_next_nan_is_traced_afresh(board, debug):
    program = debug("torch", PROGRAMS / "pytorch" / "skipping_buffers.py", flags=ARMED)
    for step in (0, 2, 4):
        stop = board.next_stop()
        assert (stop["step"], stop["text"]) == (step, "NaN born in sqrt")
        board.command("until_nonfinite")
    assert program.result() is True


@pytest.mark.parametrize("framework", ["tensorflow", "keras-torch"])
def test_skipping_in_keras_restores_moving_statistics_and_metrics(board, debug, framework):
    program = debug(framework, PROGRAMS / "keras" / "skipping_statistics.py", flags=ARMED)
    for step in (1, 3):
        stop = board.next_stop()
        assert (stop["step"], stop["text"].lower()) == (step, "nan born in sqrt")
        board.command("until_nonfinite")
    assert program.result() is True


def test_an_eager_mirrored_step_applies_no_nan(board, debug):
    program = debug("tensorflow", PROGRAMS / "tensorflow" / "skipping_mirrored_eagerly.py", flags=ARMED)
    board.next_stop()
    board.process.kill()
    assert program.result() is True


@pytest.mark.parametrize("name", ["torch", "keras-fit"])
@pytest.mark.parametrize("at_a_nan", [False, True])
def test_sigterm_releases_a_program_whose_handler_only_sets_a_flag(board, debug, name, at_a_nan):
    handler = "import signal\nsignal.signal(signal.SIGTERM, lambda *_: print('flag set'))"
    program = debug(FLAVOURS[name].framework, handler, FLAVOURS[name].statement, arguments=["bad=2"])
    board.next_stop()
    board.break_at("hidden", condition="step >= 2" if not at_a_nan else "step > 2")
    board.go("until_nonfinite") if at_a_nan else board.go("continue")
    program.popen.send_signal(signal.SIGTERM)
    assert_skipped(program) if at_a_nan else program.finish()
    assert "flag set" in program.stdout
    assert ("was sent SIGTERM" in program.stderr) == at_a_nan


def test_ctrl_c_at_a_pause_does_not_release_the_next_stop(board, launch):
    program = launch(board, "--no-wait", PROGRAMS / "plain" / "interrupted_pauses.py")
    for attempt in range(20):
        board.next_stop()
        assert board.value("attempt") == attempt
        program.popen.send_signal(signal.SIGINT)
    assert program.finish() == ""


def test_a_pause_is_announced_with_its_place_and_reason(board, debug):
    program = debug("torch", FLAVOURS["torch"].path)
    board.next_stop()
    board.break_at("hidden", condition="step == 3")
    board.go("continue")
    assert "paused at step 3 (regression.py:" in (text := program.wait_for("paused"))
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


def buffered():
    return {**os.environ, **ENVIRONMENT, "PYTHONUNBUFFERED": ""}


def test_an_unwritable_stderr_neither_hangs_a_paused_job_nor_changes_its_status(board, script, tmp_path, unwritable):
    path = script("import tb_debugger_plugin as tbdbg\ntbdbg.breakpoint()\nprint('done')")
    command = BIN / "tb-debugger", "run", "--no-wait", "--address", board.address, path
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=unwritable, env=buffered(), cwd=tmp_path) as program:
        board.next_stop()
        board.process.kill()
        assert (program.communicate(timeout=PATIENCE)[0], program.returncode) == (b"done\n", 0)


def test_an_unwritable_stderr_loses_neither_the_report_nor_its_status(warm_interpreters, tmp_path, unwritable):
    command = ["python", str(BIN / "tb-debugger"), "check", str(FLAVOURS["torch"].path), "bad=2"]
    program = warm_interpreters.popen("torch")(command, buffered(), tmp_path, stderr=unwritable)
    with program.stdin, program.stdout, program.stderr:
        assert program.wait(PATIENCE) == 3
    assert json.loads((tmp_path / "tb-debugger-report.json").read_text())["step"] == 2


def test_with_no_tensorboard_a_bad_update_is_skipped(warm):
    command = "tb-debugger", "run", f"--address=127.0.0.1:{free_port()}", *ARMED
    assert_skipped(warm("torch", *command, FLAVOURS["torch"].path, "bad=2"))


def test_a_program_sends_no_file_that_none_of_its_stacks_has_named(board, debug, tmp_path):
    (secret := tmp_path / "notes.py").write_text("private")
    debug("torch", FLAVOURS["torch"].path)
    board.next_stop()
    with pytest.raises(Refused, match="sent no file"):
        board.get("tab/source", file=str(secret))


@pytest.mark.parametrize("ending", ["raise", "exit"])
def test_an_attached_program_that_dies_of_a_nan_reports_it_and_keeps_its_status(warm, ending):
    program = warm("torch", "python", PROGRAMS / "pytorch" / "dying_of_its_loss.py", f"127.0.0.1:{free_port()}", ending)
    program.finish(1 if ending == "raise" else 2)
    assert "-Inf born in log (forward) at step 0" in program.stderr
