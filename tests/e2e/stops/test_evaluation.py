"""Validation and test loops are places to stop, and are counted apart from the steps."""

import numpy as np
import pytest
from support.harness import PROGRAMS, eventually

TORCH = PROGRAMS / "pytorch" / "evaluation_loops.py"
ENDLESS = {
    "torch": ("torch", TORCH, ["endless_validation"]),
    "keras": ("tensorflow", PROGRAMS / "keras" / "endless_validation.py", []),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_pause_stops_in_a_validation_loop_and_the_status_and_live_name_the_batch(board, debug, name):
    framework, program, arguments = ENDLESS[name]
    debug(framework, program, flags=["--no-wait"], arguments=arguments)
    assert board.wait_for_program(lambda program: (program["batch"] or 0) > 3)["step"] == 2
    frame = board.live_frame(["input"])["frame"]
    assert (frame["step"], frame["sections"][0]["summary"]["max"]) == (2, frame["batch"])
    stop = board.go("pause")
    assert (stop["reason"], stop["step"]) == ("pause", 2)
    assert board.go("to_tensor", tensors=["input"])["batch"] == stop["batch"] == board.value("input").max()
    assert board.go("step")["text"] == f"Start of evaluation batch {stop['batch'] + 1}"


def test_next_step_leaves_a_validation_without_applying_an_update(board, debug):
    debug("torch", TORCH, arguments=["validation_first"])
    assert board.next_stop()["batch"] == 0
    weight = board.value("0.weight")
    assert [board.go("step")["batch"] for _ in range(11)][-1] == 11
    assert board.go("next_step")["text"] == "Start of step 0"
    np.testing.assert_array_equal(board.value("0.weight"), weight)


def test_batches_ahead_of_the_optimizer_never_make_the_step_go_back(board, debug):
    debug("torch", TORCH, arguments=["batches_ahead_of_optimizer"])
    board.next_stop()
    assert board.go("steps", steps=11)["step"] == 11
    stops = [board.go("next_step") for _ in range(2)]
    assert [(stop["step"], stop["program_step"]) for stop in stops] == [(12, 0), (13, 1)]


def test_under_check_batches_ahead_of_the_optimizer_are_not_counted(warm):
    program = warm("torch", "tb-debugger", "check", TORCH, "nan_after_early_batches")
    program.finish(3)
    assert "at step 3\n" in program.stderr


def test_pause_stops_between_accumulated_batches(board, debug):
    debug("torch", TORCH, arguments=["endless_accumulation"], flags=["--no-wait"])
    board.wait_for_program(lambda program: program["part"] > 3)
    stop = board.go("pause")
    assert stop["text"] == f"Paused at the start of pass {stop['part']} of step 0"


def test_health_keeps_nothing_of_the_validation_batches(board, debug):
    program = debug("torch", TORCH, arguments=["count_kept_batches"])
    board.next_stop()
    board.get("tab/health")
    board.command("continue")
    eventually(lambda: board.get("tab/health") and program.has_ended())
    assert program.result() == 0
    assert board.get("tab/health")["steps"] == [0, 1, 2]


def test_in_a_sweep_breakpoints_carry_on_and_each_trial_has_its_own_program_step(board, debug):
    debug("torch", TORCH, arguments=["sweep"])
    board.next_stop()
    board.break_at("0")
    seen = [
        ((stop := board.go("continue"))["step"], stop["program_step"], len(board.value("0.bias"))) for _ in range(6)
    ]
    assert seen == [(0, None, 2), (1, None, 2), (2, 0, 3), (3, 1, 3), (4, 0, 4), (5, 1, 4)]


def test_a_tensor_watched_ahead_of_its_batch_belongs_to_that_batch(board, debug):
    debug("torch", TORCH, arguments=["watch_ahead_of_batch"])
    board.next_stop()
    board.break_at("0")
    for number, when in enumerate(["step 0", "step 1, evaluation batch 0", "step 1, evaluation batch 1", "step 1"]):
        board.go("continue")
        assert (board.value("number"), board.history("number")[-1]["when"]) == (number, when)
        assert board.history("trained")[-1]["when"] == f"step {number // 3}"


def test_a_lightning_trainer_that_validates_first_and_resumes_shows_its_own_step(board, debug):
    debug("torch-trainers", PROGRAMS / "pytorch" / "evaluation_lightning.py")
    board.next_stop()
    board.break_at("head")
    stops = [board.go("continue") for _ in range(9)]
    moments = [(stop["step"], stop["batch"], stop["part"], stop["program_step"]) for stop in stops]
    training = [(step, None, part, 50 + step) for step in (0, 1) for part in (0, 1)]
    assert moments == [*((0, batch, 0, None) for batch in range(4)), *training, (2, 0, 0, 52)]
    assert not {"encoder@2", "head@2"} & board.tensors().keys()
