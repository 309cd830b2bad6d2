"""A program that goes past what can be listed or shown is told so, and stays attached."""

import pytest
from support.harness import PROGRAMS, Refused

from tb_debugger_plugin.tensors import limits

PAST_THE_LIMITS = PROGRAMS / "plain" / "past_the_limits.py"


def notices_at_breakpoint(board):
    board.next_stop()
    assert board.go("continue")["reason"] != "step_start"
    return board.state()["program"]["notices"]


def test_tensors_past_the_limit_are_announced(board, python):
    python(PAST_THE_LIMITS, "too_many_tensors", board.logdir)
    (notice,) = board.wait_for_program(lambda program: program["notices"])["notices"]
    assert "not listed" in notice and f"{limits.TENSORS_PER_PROGRAM:,}" in notice


def test_a_name_that_is_too_long_is_announced(board, launch):
    launch(board, PAST_THE_LIMITS, "too_long_a_name")
    (notice,) = notices_at_breakpoint(board)
    assert "not listed" in notice and f"{limits.NAME_LENGTH:,} characters" in notice


@pytest.mark.parametrize("last_axis", [1, 1 << 21], ids=["sent", "left in the program"])
def test_a_tensor_of_too_many_axes_is_listed_without_values(board, debug, last_axis):
    program = debug("torch", PROGRAMS / "pytorch" / "too_many_axes.py", arguments=[last_axis])
    board.next_stop()
    board.break_at("deep", action="watch")
    board.break_at("flat")
    board.go("continue")
    (notice,) = board.state()["program"]["notices"]
    assert f"more than {limits.RANK} axes" in notice
    assert len(board.tensors()["deep"]["shape"]) == limits.RANK + 1
    with pytest.raises(Refused, match=f"has {limits.RANK + 1} axes"):
        board.value("deep")
    assert board.value("flat").tolist() == [1, 1]
    board.command("continue")
    program.finish()
