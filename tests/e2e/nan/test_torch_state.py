"""A NaN that gets into PyTorch's weights or buffers past every update is found there all the same."""

import json
import os
import re

import pytest
from support.harness import PROGRAMS

PROGRAM = PROGRAMS / "pytorch" / "spoiled_state.py"


def test_a_randomly_spoiled_tensor_is_always_named_and_a_healthy_job_is_left_in_peace(warm):
    seeds = int(os.getenv("STATE_SEEDS", "30"))
    logs = list(map(json.loads, warm("torch", PROGRAM, "random_jobs", seeds).finish().splitlines()))
    assert len(logs) == seeds
    for seed, log in enumerate(logs):
        first, _, said = log.partition("\n")
        if name := json.loads(first.removeprefix("spoiled ")):
            assert "Tagger" not in said  # That would be an earlier job's model.
            is_fault = re.search(r"^(NaN|[+-]Inf) (born|came) in", said, re.MULTILINE)
            assert is_fault or re.search(rf"nonfinite-state[^$]*? {re.escape(name)}\b", said), (seed, log)
        else:
            assert not re.search("NaN|Inf|not checked", said), (seed, log)


def test_a_moving_average_is_named_by_its_holder_at_the_next_checkpoint(checked):
    run = checked("torch", PROGRAM, "moving_average", flags=["--strict"], status=4)
    (finding,) = run.all_findings
    assert finding["rule"] == "nonfinite-state" and finding["source"].endswith("# origin")
    assert finding["text"].startswith("The weights ema.module.0.weight, ema.module.0.bias, ")
    assert "became Inf between steps 4 and 6" in finding["text"]
    assert "no NaN or Inf reached" not in run.text


def test_a_write_after_the_last_update_is_a_fault_though_the_model_is_freed(check_fault):
    check_fault(PROGRAM, "write_after_the_last_update", step=9, phase="optimizer", op="div_")


def test_a_model_that_the_collector_frees_is_looked_at_first(checked):
    assert checked("torch", PROGRAM, "collected_with_its_trainer", status=3).report["reached"] == "2.bias"


def test_a_copy_of_the_weights_in_a_checkpoint_is_looked_at_and_its_other_tensors_are_not(checked):
    (finding,) = checked("torch", PROGRAM, "moving_average_in_a_dict").all_findings
    assert finding["text"].startswith("The weights checkpoint.ema.0.weight, checkpoint.ema.0.bias, ")
    assert "scores" not in finding["text"] and finding["source"].endswith("# origin")


@pytest.mark.parametrize("how", ["data", "replaced", "attribute"])
def test_a_running_mean_that_the_step_before_has_spoiled_has_its_line(check_fault, how):
    report = check_fault(PROGRAM, "running_centre", how, step=6, phase="forward", op="div", cause="That was in step 5")
    assert ("The buffer centre.centre became NaN" in report["text"]) == (how != "attribute")


@pytest.mark.parametrize(("how", "step"), [("in_place", 3), ("in_place", 7), ("through_data", 8), ("in_place", 9)])
def test_updates_by_hand_beside_an_optimizer_are_steps(check_fault, how, step):
    check_fault(PROGRAM, "by_hand_after_an_optimizer", how, step, step=step, phase="backward", op="sqrt")


@pytest.mark.parametrize("case", ["perturbing_its_weights", "with_placeholders_and_masks", "with_a_child idles"])
def test_a_healthy_job_that_looks_alike_is_clean(checked, case):
    run = checked("torch", PROGRAM, *case.split(), flags=["--strict"])
    assert "checked 10 updates: no NaN or Inf reached" in run.text


@pytest.mark.parametrize(("kind", "words"), [("trains", "has computed gradients"), ("command", "another in Python")])
def test_a_child_that_may_train_is_a_gap(checked, kind, words):
    run = checked("torch", PROGRAM, "with_a_child", kind, flags=["--strict"], status=4)
    assert [words in gap for gap in run.gaps] == [True]
