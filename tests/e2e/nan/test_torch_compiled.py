"""Compiled code stays compiled under `check`, and its faults are found all the same."""

import pytest
from support.harness import PROGRAMS

COMPILED = PROGRAMS / "pytorch" / "compiled_steps.py"
WAYS = ["the_model", "the_model_in_place", "a_part", "a_function", "the_optimizer", "the_whole_step"]


@pytest.mark.parametrize("way", WAYS)
def test_a_healthy_run_has_the_same_graphs_breaks_and_results(checked_and_plain, way):
    checked, plain = checked_and_plain(COMPILED, "healthy", way)
    assert checked == plain and not plain.splitlines()[-1].startswith("[]")


@pytest.mark.parametrize("way", WAYS)
def test_a_fault_has_its_line_and_its_step(check_fault, way):
    check_fault(COMPILED, "forward_fault", way, step=5, phase="forward", op="sqrt")


@pytest.mark.parametrize("with_backward", [False, True])
def test_gradients_that_a_compiled_update_cleans_are_no_fault(checked_and_plain, with_backward):
    checked, plain = checked_and_plain(COMPILED, "cleans_its_gradients", with_backward)
    assert checked == plain


def test_a_function_that_was_compiled_before_attaching_stays_compiled(board, warm):
    program = warm("torch-compiled", COMPILED, "attach_after_compiling", board.address)
    stop = board.next_stop()
    assert stop["step"] == 5 and board.source_line(stop["stack"]).endswith("(z + 50).sqrt()  # origin")
    board.command("until_nonfinite")
    assert program.finish().splitlines()[-1].split()[-2:] == ["20", "0"]


def test_a_fault_that_only_compiled_code_has_is_reported_as_that(check_fault):
    report = check_fault(COMPILED, "careless_backend", step=4, phase="forward", cause="only under torch.compile")
    assert report["origin"]["op"] == "torch.compile(<lambda>)"


def test_compiled_dropout_makes_the_replay_a_likeness_and_the_report_says_so(check_fault):
    check_fault(COMPILED, "compiled_dropout", step=5, phase="forward", caveat="draws random numbers")


def test_live_and_health_take_only_the_steps_that_they_look_into_out_of_compilation(board, debug):
    program = debug("torch-compiled", COMPILED, arguments=["rounds_on_request"], flags=["--no-wait"])

    def compiled_steps(look):
        look()
        program.tell("go")
        return int(program.wait_for("compiled ").split()[1])

    def show(*tensors):
        return lambda: board.post("live", viewer="test", settings={"tensors": tensors, "fps": 10}, seen=0)

    board.wait(lambda state: state["program"])
    assert compiled_steps(lambda: None) == 200
    assert compiled_steps(show("0.weight", "0.weight.grad")) == 200
    while compiled_steps(show("1")) == 200:  # The order may arrive after a round.
        pass
    assert board.live_frame(["1"])["frame"]["sections"][0]["name"] == "1"
    assert compiled_steps(lambda: board.get("tab/health")) > 0
