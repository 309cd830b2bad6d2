"""An exception that nothing catches is a fault with a line, a layer, and the tensors that went in."""

import json

import numpy as np
import pytest
from support.harness import PROGRAMS

import tb_debugger_plugin as tbdbg

TORCH = PROGRAMS / "pytorch" / "exception_in_step.py"
WRAPPED = PROGRAMS / "pytorch" / "exception_into_exit.py"
KERAS = PROGRAMS / "keras" / "exception_in_layer.py"


@pytest.fixture
def failure(warm, tmp_path):
    def run(framework, program, case):
        flags = "--break-on=exception", "--report=report.json", "--save=stops"
        process = warm(framework, "tb-debugger", "check", *flags, program, case)
        process.finish(3)
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["kind"] == "exception" and "\\x1b" not in repr(report) and "Traceback" in report["traceback"]
        return report, {each["label"]: each["description"] for each in report["inputs"]}

    return run


def test_a_shape_error_names_its_layer_and_saves_this_steps_batch(failure, tmp_path):
    report, inputs = failure("torch", TORCH, "shape")
    origin = report["origin"]
    assert (report["step"], origin["op"], origin["layer"]) == (2, "RuntimeError", "head.0")
    assert origin["source"].endswith("# head") and "(2x10 and 8x3)" in report["cause"]
    assert inputs["input"].startswith("float32 [2, 10]") and inputs["self.weight"].startswith("float32 [3, 8]")
    stop = tbdbg.load(tmp_path / "stops")
    assert stop.batch["input"].tolist() == [[[4] * 5], [[5] * 5]]
    assert stop.tensors["conv"].shape == (2, 2, 5) and "head.0" not in stop.tensors


def test_an_error_outside_any_layer_shows_the_tensors_of_its_line(failure, tmp_path):
    report, inputs = failure("torch", TORCH, "label")
    assert report["origin"]["source"].endswith("# label") and list(inputs) == ["logits", "y"]
    assert np.load(tmp_path / "report.npz")["input1"].tolist() == [0, 7]


def test_an_error_in_a_loaders_worker_names_the_line_there(failure):
    report, _ = failure("torch", TORCH, "worker")
    assert report["origin"]["source"].endswith("# worker") and report["origin"]["phase"] == "input"
    assert report["cause"] == "shape '[3, 3]' is invalid for input of size 4"


@pytest.mark.parametrize(
    ("framework", "case", "cause"),
    [
        (
            "tensorflow",
            "graph",
            "Dimensions must be equal, but are 5 and 4 for MatMul with input shapes: [4,5], [4,2].",
        ),
        ("tensorflow", "eager", "Matrix size-incompatible: In[0]: [4,5], In[1]: [4,2]"),
        ("keras-torch", "eager", "mat1 and mat2 shapes cannot be multiplied (4x5 and 4x2)"),
    ],
)
def test_a_keras_error_is_told_without_its_wrapping(failure, framework, case, cause):
    report, inputs = failure(framework, KERAS, case)
    assert report["origin"]["source"].endswith("# mix") and report["origin"]["layer"].endswith("mix")
    assert report["cause"].removeprefix("mm: ") == cause
    assert inputs["x"].startswith("float32 [4, 5]") and inputs["self.w"].startswith("float32 [4, 2]")


def test_without_the_option_the_script_keeps_its_own_status(warm, tmp_path):
    warm("torch", "tb-debugger", "check", TORCH, "shape").finish(1)
    assert not (tmp_path / "tb-debugger-report.json").exists()


@pytest.mark.parametrize(
    ("case", "flags", "status", "last_words"),
    [
        ("hydra", (), 3, "stopped at a fault."),
        ("hydra", ("--on-fault=skip",), 3, "stopped at a fault."),
        ("own", (), 3, "stopped at a fault."),
        ("own", ("--on-fault=skip",), 75, "found 1 fault; the script then ended with a status of its own."),
    ],
)
def test_an_exception_that_is_turned_into_an_exit_is_a_fault(warm, tmp_path, case, flags, status, last_words):
    if case == "hydra":
        pytest.importorskip("hydra")
    process = warm("torch", "tb-debugger", "check", "--break-on=exception", *flags, WRAPPED, case)
    process.finish(status)
    report = json.loads((tmp_path / "tb-debugger-report.json").read_text())
    origin = report["origin"]
    assert (report["step"], origin["op"], origin["layer"]) == (2, "RuntimeError", "0")
    assert origin["source"].endswith("# origin") and process.stderr.endswith(f"{last_words}\n")


def test_the_tab_stops_at_an_exception_that_an_attached_program_turns_into_an_exit(warm, board):
    process = warm("torch", "python", WRAPPED, "own", board.address)
    board.next_stop()
    assert board.source_line(board.go("continue")["stack"]).endswith("# origin")
    assert board.variables()["width"]["text"] == "5"
    board.command("continue")
    process.finish(75)
    detail = board.wait_for_status("failed")["detail"]
    assert "RuntimeError: " in detail and "mat1 and mat2" in detail and detail.endswith("It exited with status 75.")


def test_a_plain_exit_is_no_fault(warm):
    process = warm("torch", "tb-debugger", "check", "--break-on=exception", PROGRAMS / "plain" / "endings.py", "exit=5")
    process.finish(5)
    assert "none came" in process.stderr
