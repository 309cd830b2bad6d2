"""A spike stops the program before its update, and is explained, in every way of training."""

import json
import re

import numpy as np
import pytest
from support.harness import PROGRAMS, Refused, two_ranks_meeting

import tb_debugger_plugin as tbdbg

SPIKE = ["--break-on", "spike"]
TORCH = PROGRAMS / "pytorch" / "spike_regression.py"
KERAS = PROGRAMS / "keras" / "spike_regression.py"
PUZZLES = PROGRAMS / "pytorch" / "spike_puzzles.py"
# Each is a framework and a command, to which a test adds the trouble.
WAYS = {
    "torch": ("torch", TORCH, "plain"),
    "scaled": ("torch", TORCH, "scaled"),
    "compiled": ("torch-compiled", TORCH, "compiled"),
    "fit": ("tensorflow", KERAS, "fit"),
    "xla": ("tensorflow", KERAS, "xla"),
    "eager": ("tensorflow", KERAS, "tape"),
    "keras-torch": ("keras-torch", KERAS, "fit"),
    "keras-jax": ("jax", KERAS, "xla"),
    "linen": ("jax", PROGRAMS / "jax" / "spike_regression.py"),
}
PLAIN_TORCH = WAYS["torch"]


def weights_in(printed):
    return np.concatenate([np.ravel(each) for each in json.loads(printed.splitlines()[-1])])


@pytest.mark.parametrize("way", WAYS)
def test_one_bad_example_is_named_and_skipping_it_leaves_no_trace(checked, warm, way):
    without = warm(*WAYS[way], "batch_left_out")
    run = checked(*WAYS[way], "bad_label", flags=[*SPIKE, "--on-fault", "skip"], status=3)
    report, spike = run.report, run.report["spike"]
    assert (report["kind"], report["step"], report["weights_changed"]) == ("spike", 100, False)
    assert (spike["shape"], spike["measure"], spike["blame"]) == ("sudden", "loss", "data")
    assert spike["value"] == pytest.approx(999**2 / 16, rel=0.02) == report["recent"][-1]["loss"]
    assert report["examples"] == [{"row": 5, "index": None if way in ("eager", "linen") else 1605, "part": 0}]
    assert report["origin"]["source"].endswith("# call")
    assert "The learning rate is 0.02" in spike["updates"]
    assert "gradient norm" in run.text and "trained on past 1 fault" in run.text and not run.findings
    np.testing.assert_allclose(weights_in(run.printed), weights_in(without.finish()), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("way", ["torch", "fit", "eager", "keras-torch", "linen"])
def test_after_a_jump_of_the_learning_rate_the_weights_are_blamed(checked, way):
    run = checked(*WAYS[way], "rate_jump", flags=SPIKE, status=3)
    spike = run.report["spike"]
    assert (run.report["step"], len(run.printed.splitlines())) == (100, 100)
    assert (spike["blame"], run.report["examples"]) == ("weights", [])
    assert spike["tensor"].removeprefix("net/") in ("0", "2", "3", "first", "norm", "last", "layers_0", "layers_2")
    assert run.report["origin"]["layer"] == spike["tensor"]
    assert "jumped from 0.02 to 40 at step 99" in spike["updates"]


def test_a_ragged_batch_is_told_from_the_weights_but_none_of_its_rows_is_named(checked):
    report = checked("tensorflow", KERAS, "ragged", "bad_label", flags=SPIKE, status=3).report
    assert report["spike"]["verdict"].startswith("It is the data") and report["examples"] == []


def test_in_a_divergence_the_layer_that_grew_first_is_named_with_its_step(checked):
    run = checked("torch", PUZZLES, "a_layer_that_grows_unseen", flags=SPIKE, status=3)
    spike = run.report["spike"]
    assert 300 < run.report["step"] < 380
    assert (spike["blame"], spike["tensor"]) == ("weights", "1")
    assert spike["value"] == run.report["recent"][-1]["loss"]
    assert 137 <= spike["tensor_since"] <= 256  # It has tripled by step 138, and step 256 is always sampled.


def test_the_rows_of_a_later_pass_are_ranked_by_their_excess(checked):
    report = checked("torch", TORCH, "two_passes", "two_bad_labels", flags=SPIKE, status=3).report
    assert report["examples"] == [{"row": 6, "index": 1614, "part": 1}, {"row": 1, "index": 1609, "part": 1}]


@pytest.mark.parametrize("way", ["torch", "fit"])
def test_a_spike_of_the_gradient_alone_is_traced_to_its_example(checked, way):
    report = checked(*WAYS[way], "steep", flags=SPIKE, status=3).report
    assert (report["step"], report["spike"]["measure"]) == (100, "gradient_norm")
    assert [each["index"] for each in report["examples"]] == [1605]


def test_under_a_trainer_the_norms_are_those_that_it_logs_from_ahead_of_its_clipping(checked):
    run = checked("torch-trainers", PUZZLES, "a_trainer_that_clips", flags=SPIKE, status=3)
    logged = [float(line.split()[1]) for line in run.printed.splitlines() if line.startswith("norm")]
    *before, last = [each["gradient_norm"] for each in run.report["recent"]]
    assert before == pytest.approx(logged[-len(before) :], rel=1e-4) and last > 100 * max(before) > 10
    assert [each["index"] for each in run.report["examples"]] == [5]


def test_unless_it_is_a_reason_to_stop_a_spike_is_a_finding_and_changes_nothing(checked, warm):
    plain = warm(*PLAIN_TORCH, "mild_label")
    run = checked(*PLAIN_TORCH, "mild_label", flags=["--strict"], status=4)
    assert (run.findings["spike"]["step"], run.report) == (100, None)
    assert run.printed == plain.finish()
    assert "spike" not in checked(*PLAIN_TORCH, "mild_label", flags=["--spike-sensitivity", "0.001"]).findings


def test_skipping_gives_up_when_it_is_the_weights(checked):
    run = checked(*PLAIN_TORCH, "rate_jump", flags=[*SPIKE, "--on-fault", "skip"], status=3)
    assert (run.report["step"], run.report["others"][-1]["step"]) == (100, 109) and "10 faults in a row" in run.text


@pytest.mark.parametrize("way", ["torch", "fit", "linen"])
def test_skipping_ends_when_the_data_has_changed_for_good(checked, way):
    run = checked(*WAYS[way], "new_labels", flags=[*SPIKE, "--on-fault", "skip"], status=3)
    assert run.text.count("new normal") == 1 and "From step 108 on" in run.text
    assert "trained on past 8 faults" in run.text and len(run.printed.splitlines()) == 121


def test_running_out_of_memory_costs_the_explanations_and_nothing_else(warm):
    command = "torch", "tb-debugger", "check", *SPIKE, "--on-fault", "skip", TORCH
    usual = warm(*command, "with_nans_at_steps_16_and_110", "bad_label")
    starved = warm(*command, "the_same_out_of_memory", "bad_label")
    starved.expects_debugger_to_fail = True
    assert starved.finish(3) == usual.finish(3) and "It is the data" in usual.stderr
    assert "NaN or Inf born in an unknown op (forward) at step 16" in starved.stderr
    assert starved.stderr.count("could not explain it: torch.OutOfMemoryError: CUDA out of memory") == 2
    assert "Health has lost samples" in starved.stderr and "120 updates: trained on past 3 faults" in starved.stderr


def test_a_nan_is_a_fault_for_whoever_asks_for_spikes(checked):
    run = checked(*PLAIN_TORCH, "nan_label", flags=SPIKE, status=3)
    assert (run.report["kind"], run.report["spike"]) == ("nonfinite", None)
    assert [line.split()[0] for line in run.text.partition("learning rate\n")[2].splitlines()[:2]] == ["0", "1"]


def test_a_saved_spike_has_its_batch_and_its_timeline(checked, start_tensorboard, tmp_path):
    run = checked(*PLAIN_TORCH, "bad_label", flags=[*SPIKE, "--save", "logs/stops"], status=3)
    stop = tbdbg.load(tmp_path / "logs/stops")
    assert stop.report["spike"] == run.report["spike"]
    assert stop.batch["labels"][5] == 999 and "3" in stop.tensors
    board = start_tensorboard()
    board.program = next(iter(board.saved_stops(1).values()))["id"]
    timeline = board.get("tab/timeline")
    assert [each["loss"]["high"] for each in timeline["spans"][:100]] == pytest.approx(
        [float(each) for each in run.printed.split()]
    )
    assert [(each["step"], each["kind"]) for each in timeline["marks"]] == [(100, "stop")]


def test_a_checked_block_raises_at_a_spike(warm):
    assert warm("torch", TORCH, "in_a_checked_block", "bad_label").finish().endswith("spike 1605\n")


def test_letting_a_spike_through_applies_it_and_keeps_watching(board, debug, warm):
    plain = warm(*PLAIN_TORCH, "mild_label")
    program = debug("torch", TORCH, arguments=["plain", "mild_label"])
    board.next_stop()
    assert board.go("until_spike")["reason"] == "spike"
    assert board.value("labels", "[5]") == 99
    board.command("until_spike", let_through=True)
    assert program.finish() == plain.finish()
    assert board.wait_for_status("ended")["until_spike"]
    assert [each["kind"] for each in board.get("tab/timeline")["marks"]] == ["stop", "stop"]


def test_the_tabs_sensitivity_moves_the_limits_at_once_and_lasts_until_a_run_is_given_another(board, warm):
    def start(*flags):
        job = TORCH, "plain", "mild_label"
        program = warm("torch", "tb-debugger", "run", "--address", board.address, *SPIKE, *flags, *job)
        board.next_stop()
        return program, board.state()["program"]["spike_sensitivity"]

    program, shown = start("--spike-sensitivity", "0.001")
    assert (shown, board.go("steps", steps=100)["step"]) == (0.001, 100)
    with pytest.raises(Refused, match="above 0"):
        board.post("set_spike_sensitivity", sensitivity=0)
    board.post("set_spike_sensitivity", sensitivity=2)
    assert board.go("continue")["reason"] == "spike"
    for flags, expected in (["--spike-sensitivity", "0.001"], 2), ([], 1):
        board.command("detach")
        program.finish()
        program, shown = start(*flags)
        assert shown == expected


def on_two_ranks(warm, case):
    meeting = two_ranks_meeting()
    command = "tb-debugger", "check", *SPIKE, "--on-fault", "skip", TORCH, case, "none"
    return [warm("torch", *command, env={**meeting, "RANK": rank}) for rank in "01"]


def test_a_spike_on_one_rank_is_skipped_by_all(warm, tmp_path):
    ranks = on_two_ranks(warm, "with_a_bad_label_on_rank_1")
    weights = [weights_in(each.finish(3)) for each in ranks]
    assert np.array_equal(*weights) and np.abs(weights[0]).max() < 3
    report = json.loads((tmp_path / "tb-debugger-report.json").read_text())
    assert (report["origin"]["rank"], report["examples"][0]["row"]) == (1, 5)
    assert "the rank with the spike reports it" in ranks[0].stderr


def test_the_ranks_learn_a_new_source_together_whichever_of_them_meets_it(warm):
    ranks = on_two_ranks(warm, "with_a_new_source_on_each_rank_in_turn")
    assert np.array_equal(*(weights_in(each.finish(3)) for each in ranks))
    said = ranks[0].stderr + ranks[1].stderr
    assert set(re.findall(r"(?:spiked to \S+|came again) at step (\d+)", said)) == {"90", "95", "100", "105", "118"}
    assert "From step 110 on" in said and said.count("trained on past 5 faults") == 2


def test_the_first_turn_of_another_tasks_head_is_no_spike_but_a_later_bad_batch_is(checked):
    assert checked("torch", PUZZLES, "two_heads_in_turn", flags=SPIKE, status=3).report["step"] == 650
