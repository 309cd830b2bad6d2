"""The TensorFlow and Keras adapters hold only so much memory, and only for so long."""

import numpy as np
import pytest
from support.flavours import expected
from support.harness import PROGRAMS
from support.marked_lines import marked_in

SWEEP = PROGRAMS / "keras" / "sweep.py"
REGRESSION = PROGRAMS / "keras" / "regression_variants.py"
MEMORY_USE = PROGRAMS / "tensorflow" / "memory_use.py"
TRIALS = [("tensorflow", "fit"), ("tensorflow", "eager_fit"), ("tensorflow", "function"), ("keras-torch", "fit")]


@pytest.mark.parametrize("mode", ["idle", "check", "breakpoint"])
@pytest.mark.parametrize(("framework", "trial"), TRIALS)
def test_a_sweep_keeps_no_earlier_model(request, warm, framework, trial, mode):
    if mode == "check":
        program = warm(framework, "tb-debugger", "check", SWEEP, trial)
    else:
        board = request.getfixturevalue("board")
        program = request.getfixturevalue("debug")(framework, SWEEP, arguments=[trial])
        board.next_stop()
        if mode == "breakpoint":
            board.break_at("hidden", condition="step < 0")
        board.command("continue")
    # Keras 3.10 keeps every model that it has fitted in a graph, with the debugger or without.
    assert program.result() == [0, 0] or program.result() == warm(framework, SWEEP, trial).result()


@pytest.mark.parametrize("way", ["eager", "graph", "xla"])
def test_finding_an_origin_does_not_keep_every_intermediate(checked, tmp_path, way):
    run = checked("tensorflow", MEMORY_USE, "a_long_chain", way, status=3)
    assert [run.report["origin"]["line"]] == marked_in(MEMORY_USE, "a_long_chain")
    assert run.report["caveat"] is None and np.isnan(np.load(tmp_path / "report.npz")["output"]).all()
    assert int(run.printed) < 640


def test_an_eager_step_that_has_shed_its_tensors_still_has_breakpoints_and_restores_its_averages(board, debug):
    program = debug("tensorflow", MEMORY_USE, arguments=["an_eager_fit_with_no_room_for_its_tensors"])
    board.next_stop()
    assert board.go("to_tensor", tensors=["shift.grad"])["step"] == 0
    assert board.go("until_nonfinite")["origin"]["chain"][0]["phase"] == "input"
    board.command("continue")
    assert program.result() is True


def test_a_replay_says_when_it_cannot_show_every_tensor(board, debug):
    arguments = ["with_little_room_for_a_replay", "bad=4"]
    debug("tensorflow", REGRESSION, flags=["--no-wait", "--break-on=nonfinite"], arguments=arguments)
    board.next_stop()
    assert np.isnan(board.value("root")).sum() == 1 and not board.history("hidden")
    assert "were left out" in board.state()["program"]["notices"][0]
    board.go("next_step")
    assert not board.state()["program"]["notices"]


def test_a_condition_on_the_loss_sends_only_the_loss_to_the_host_and_its_stop_shows_the_rest(board, debug):
    program = debug("tensorflow", REGRESSION, arguments=["counting_what_reaches_the_host"])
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


@pytest.mark.parametrize("place", ["host", "accelerator"])
def test_measuring_a_tensor_takes_at_most_a_quarter_of_its_size(warm, place):
    ours, numpys, growth, read = warm("tensorflow", MEMORY_USE, "measuring", place).result()
    assert ours == pytest.approx(numpys) and ours[1:3] == [3, 3]
    assert growth <= 128 / 4
    assert not (place == "accelerator" and read)


def test_what_is_kept_past_the_budget_goes_to_the_host(warm):
    assert warm("tensorflow", MEMORY_USE, "keeping_past_the_budget").result() == [True, True, False, True, 20]


def test_variables_past_the_budget_are_copied_to_the_host_and_a_bad_update_is_still_taken_back(board, debug):
    program = debug("tensorflow", REGRESSION, arguments=["with_little_room_for_variables", "bad=3"])
    board.next_stop()
    assert board.go("until_nonfinite")["origin"]["chain"][0]["op"] == "Sqrt"
    assert program.wait_for("host [") == "host [[3, 5]]\n"
    assert "variables to the host" in board.state()["program"]["notices"][0]
    board.command("continue")
    np.testing.assert_allclose(program.result()["weight"], expected(skip=3)[1], rtol=1e-3)
