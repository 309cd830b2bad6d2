"""A copy of a graph that fails lets training go on, and an error of the program's own reaches the program."""

import pytest
from support.harness import PROGRAMS

GRAPHS = PROGRAMS / "tensorflow" / "failing_graphs.py"


def assert_same(program, plain):
    for ours, theirs in zip(program.result(), plain.result(), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    "case",
    [
        "sabotaged_fit at_once graph",
        "sabotaged_fit later graph",
        "sabotaged_fit later xla",
        "sabotaged_step_with_many_effects",
    ],
    ids=["before it starts", "after its update", "under XLA", "after many effects"],
)
def test_a_copy_that_fails_detaches_once_and_nothing_is_lost_or_done_twice(warm, case):
    program = warm("tensorflow", "tb-debugger", "check", GRAPHS, *case.split())
    program.expects_debugger_to_fail = True
    assert_same(program, warm("tensorflow", GRAPHS, *case.split()))
    assert program.stderr.count("debugger failed and has detached") == 1
    assert "own graph has finished the call" in program.stderr and "not checked in full" in program.stderr


def test_what_only_xla_lets_pass_goes_on_when_a_breakpoint_takes_the_function_out(board, debug, warm):
    case = "a_token_out_of_range_under_xla"
    program = debug("tensorflow", GRAPHS, arguments=[case])
    program.expects_debugger_to_fail = True
    board.next_stop()
    board.break_at("table", condition="step < 0")
    board.command("continue")
    assert_same(program, warm("tensorflow", GRAPHS, case))
    assert program.stderr.count("debugger failed and has detached") == 1


def test_what_only_xla_lets_pass_goes_on_when_a_loop_of_steps_is_taken_apart(warm):
    case = "an_index_out_of_range_in_an_xla_loop"
    program = warm("tensorflow", "tb-debugger", "check", GRAPHS, case)
    program.expects_debugger_to_fail = True
    assert_same(program, warm("tensorflow", GRAPHS, case))
    assert program.stderr.count("debugger failed and has detached") == 1


@pytest.mark.parametrize("way", ["graph", "xla"])
def test_the_programs_own_errors_reach_it_once_and_leave_the_debugger_attached(warm, way):
    command = GRAPHS, "own_errors_and_then_a_nan", way
    plain = warm("tensorflow", *command)
    assert [kind for kind, _ in plain.result()[0]] == ["InvalidArgumentError"] * 2 + ["OutOfRangeError"]
    assert warm("tensorflow", "tb-debugger", "check", *command).finish(3) == plain.stdout


def test_a_detach_finishes_the_call_and_leaves_nothing_behind(warm):
    cases = [
        "fit:tensorflow.graphs.annotations.Annotations.enter:3",  # While the step is traced.
        "fit:tensorflow.graphs.runner.read_numbers:2",  # After a variant has run.
        "many_steps:tensorflow.graphs.runner.read_numbers:2",
        "on_a_thread:tensorflow.recording.journal.Journal.add:40",  # Inside an op, and not where it was attached.
        "eager:keras.models.user_stack:2",
        "replicas:tensorflow.capture.gradients.Gradients._note_losses:4",  # The first replica is waiting for it.
    ]
    program = warm("tensorflow", PROGRAMS / "tensorflow" / "detaching.py", *cases)
    program.expects_debugger_to_fail = True
    assert program.result() == [{case: [] for case in cases}, [True, "RealDiv", 1]]
    assert program.stderr.count("debugger failed and has detached") == len(cases)
