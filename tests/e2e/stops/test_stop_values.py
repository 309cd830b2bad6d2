"""A stop shows the values of its own step, and says so of anything older."""

import numpy as np
import pytest
from support.harness import PROGRAMS, Refused

CASES = PROGRAMS / "pytorch" / "stop_values.py"


def test_an_activation_that_is_overwritten_in_place_is_right_or_absent_at_a_conditional_stop(board, debug):
    debug("torch", CASES, arguments=["overwritten"])
    board.next_stop()
    board.break_at("loss", condition="step >= 5")
    board.go("continue")
    assert board.value("0").min() < 0 and board.value("labels").max() == 5
    np.testing.assert_array_equal(board.value("1"), board.value("0").clip(0))
    board.go("continue")
    assert board.value("2").any() and board.history("2")[-1]["when"] == "step 5"


def test_a_log_point_a_condition_and_live_say_when_an_operand_is_older(board, debug):
    debug("torch", CASES, arguments=["sequential"])
    board.next_stop()
    board.break_at("input", action="log", message="loss * 0")
    board.break_at("input", condition="step == 3 and isfinite(loss)")
    assert board.go("continue")["text"].endswith("(loss is from step 2)")
    assert board.get("tab/log")["lines"][-1]["text"].endswith("0 (loss is from step 2)")
    board.go("next_step")
    assert [each["older"] for each in board.live_frame(["0", "0.weight"])["frame"]["sections"]] == ["step 3", ""]


def test_a_watch_says_which_step_prev_is_from(board, debug):
    debug("torch", CASES, arguments=["linear"])
    board.next_stop()
    board.break_at("loss", condition="step % 5 == 1")
    board.go("continue"), board.go("continue"), board.watch("loss - prev(loss)")
    assert board.get("tab/watches")["results"][0]["older"] == "prev(loss) is from step 1"


def test_prev_shows_no_change_when_an_update_changed_nothing(board, debug):
    debug("torch", CASES, arguments=["rate_falls_to_zero"])
    board.next_stop()
    board.break_at("optimizer.before_step", "optimizer.after_step")
    changes = [board.go("continue") and float(board.watch("abs(weight - prev(weight)).max()")) for _ in range(4)]
    assert changes == pytest.approx([0, 0.1, 0, 0])
    assert len(board.history("weight.grad")) == 2


@pytest.mark.parametrize("width", [512, 1100], ids=["1 MB", "over 4 MiB"])
def test_every_weight_of_a_large_model_can_be_compared_and_an_edit_leaves_its_history_alone(board, debug, width):
    debug("torch", CASES, arguments=["large", width])
    board.next_stop()
    board.break_at("optimizer.before_step", "optimizer.after_step")
    board.go("continue")
    board.go("continue")
    after, before = (board.value("11.weight", "0", back) for back in (0, 1))
    assert np.median(np.abs(after - before)) == pytest.approx(0.1, rel=1e-3)
    board.assign("11.weight", "0", "7")
    for back, wanted in enumerate([np.full(width, 7), after, before]):
        np.testing.assert_array_equal(board.value("11.weight", "0", back), wanted)
    board.go("continue")
    with pytest.raises(Refused, match="was not kept"):
        board.value("11.weight", "0", back=3)
    board.clear_breakpoints()
    board.go("steps", steps=4)
    assert board.value("10.weight", "0", back=1).shape == (width,)


def test_the_stack_of_a_stop_on_a_weight_or_a_gradient_is_where_the_program_is(board, debug):
    debug("torch", CASES, arguments=["sequential"])
    board.next_stop()
    board.break_at("0.weight", "0.grad", "0.weight.grad")
    lines = [board.source_line(board.go("continue")["stack"]).strip() for _ in range(3)]
    assert lines == ["return model(torch.ones(2)).sum()  # call", "compute(step).backward()", "optimizer.step()"]


def test_the_programs_own_labels_keep_their_name(board, debug):
    debug("torch", CASES, arguments=["own_labels"])
    board.next_stop()
    board.go("to_tensor", tensors=["loss"])
    assert board.value("labels").tolist() == [0]
