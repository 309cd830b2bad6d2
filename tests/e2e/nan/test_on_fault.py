"""What follows a fault when nobody is watching: `--on-fault`, and `tbdbg.check`."""

import json

import numpy as np
import pytest
from support.flavours import FLAVOURS, expected
from support.harness import PROGRAMS, free_port

LOOP = PROGRAMS / "pytorch" / "on_fault.py"


@pytest.mark.parametrize("name", FLAVOURS)
def test_skip_trains_on_as_if_the_bad_update_had_been_left_out(warm, tmp_path, name):
    flavour = FLAVOURS[name]
    flags = "--on-fault=skip", "--save=stops"
    process = warm(flavour.framework, "tb-debugger", "check", *flags, flavour.path, "bad=2")
    np.testing.assert_allclose(json.loads(process.finish(3))["weight"], expected(skip=2)[1], rtol=1e-4)
    assert "The update is skipped and training goes on." in process.stderr
    assert process.stderr.endswith("trained on past 1 fault.\n")
    assert [path.name[-5:] for path in (tmp_path / "stops").iterdir()] == ["step2"]


def test_skip_gives_up_after_ten_in_a_row_and_keeps_the_first_and_the_newest_stops(warm, tmp_path):
    process = warm("torch", "tb-debugger", "check", "--on-fault=skip", "--save=stops", LOOP, "long_streak")
    assert process.finish(3) == "True\n"
    assert "That is 10 faults in a row" in process.stderr and "stopped after 19 faults" in process.stderr
    assert "Begin with the first, at step 10." in process.stderr
    assert {int(path.name.partition("step")[2]) for path in (tmp_path / "stops").iterdir()} == {0, 10, 17, 18, 19}


def test_pause_with_no_tensorboard_skips_and_never_exits(warm, tmp_path):
    process = warm("torch", LOOP, "pause_alone", f"localhost:{free_port()}")
    assert process.finish() == "True\n"
    assert process.stderr.count("born in") == 1 and "No TensorBoard is connected" in process.stderr
    assert len(list((tmp_path / "stops").iterdir())) == 4


def test_exit_runs_finally_blocks_and_passes_through_except_exception(warm):
    program = warm("torch", "python", LOOP, "exit_through_handlers", f"localhost:{free_port()}")
    assert program.finish(3) == "saved a checkpoint True\n"


def test_pdb_opens_in_the_nearest_living_frame_and_obeys_continue_and_quit(warm):
    process = warm("torch", "tb-debugger", "check", "--on-fault=pdb", LOOP, "two_faults")
    for line in ("p 'at', step, sign", "continue", "p 'at', step, sign", "quit"):
        process.tell(line)
    output = process.finish(3)
    assert "('at', 1, -1)" in output and "('at', 3, -1)" in output and "clean True" in output
    assert "loss_of has returned, so pdb opens in train." in process.stderr


def test_pdb_opens_at_the_frame_that_raised(warm):
    process = warm("torch", "tb-debugger", "check", "--break-on=exception", "--on-fault=pdb", LOOP, "wrong_shape")
    for line in ("p x.shape", "continue"):
        process.tell(line)
    assert "torch.Size([3, 5])" in process.finish(3)


def test_check_blocks_repeat_and_nest_and_leave_nothing_behind(warm, tmp_path):
    process = warm("torch", LOOP, "check_blocks")
    *repeats, healthy, nested, saved, raised = process.result()
    for each in repeats:
        assert (each["step"], each["origin"]["op"]) == (2, "sqrt")
        assert "return model(x.sqrt()).sum()" in each["text"] and "The weights are not updated" in each["text"]
    assert healthy is None and nested["origin"]["op"] == "sqrt"
    assert saved["saved"] in saved["text"] and saved["saved"].startswith(str(tmp_path / "stops"))
    assert raised["kind"] == "exception" and raised["from"].startswith("RuntimeError")
    assert "born in" not in process.stderr and not (tmp_path / "tb-debugger-report.json").exists()


@pytest.mark.parametrize("name", ["keras-fit", "tf-xla", "keras-torch"])
def test_check_blocks_repeat_on_a_model_that_has_trained_before(warm, name):
    way = "xla" if name == "tf-xla" else "fit"
    found, is_clean = warm(FLAVOURS[name].framework, PROGRAMS / "keras" / "regression_checked_later.py", way).result()
    assert found == ["return keras.ops.sqrt(x + 50)  # root"] * 3 and is_clean


def test_a_check_block_inside_an_attached_program_raises_and_does_not_pause(debug, board):
    assert debug("torch", LOOP, flags=["--no-wait"], arguments=["block_while_attached"]).finish() == "True\n"
    board.wait_for_status("ended")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("attach(on_fault='ignore')", "on_fault must be one of pause, exit, skip, pdb, not 'ignore'"),
        ("check(break_on='nan')", "break_on must be nonfinite, spike, exception, or several"),
    ],
)
def test_a_bad_choice_is_named(python, call, message):
    process = python("-c", f"import tb_debugger_plugin as tbdbg; tbdbg.{call}")
    process.finish(1)
    assert f"ValueError: {message}" in process.stderr


@pytest.mark.parametrize("tidying", ["untidy", "tidy"])
def test_a_program_that_gives_up_after_many_bad_batches_is_not_shown_an_earlier_one(warm, tmp_path, tidying):
    warm("torch", "tb-debugger", "check", "--report=report.json", LOOP, "giving_up", tidying).finish(3)
    report = json.loads((tmp_path / "report.json").read_text())
    rows = [each["row"] for each in report["examples"]]
    assert report["origin"]["op"] == "sqrt"
    assert rows == [10] if tidying == "untidy" else (rows, "earlier batch" in report["caveat"]) == ([], True)
