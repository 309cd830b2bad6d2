"""Two real ranks under DeepSpeed. A job trains several models in turn, six steps each, and its steps count on."""

import json

import pytest
from support.harness import PROGRAMS
from support.torchrun import torchrun

ZERO = PROGRAMS / "pytorch" / "zero.py"
REPLAYED = "zero0", "zero1", "zero2", "unchecked", "accumulating"


@pytest.fixture
def run(warm, tmp_path):
    def run(*command, status=0):
        job = torchrun(warm, *command, interpreter="torch-deepspeed")
        job.finish(status)
        return job.stderr, [json.loads((tmp_path / f"results{rank}.json").read_text()) for rank in (0, 1)]

    return run


def faults(tmp_path):
    report = json.loads((tmp_path / "report.json").read_text())
    return sorted([report, *report["others"]], key=lambda each: each["step"])


def losses(results):
    return [{setting: each["losses"] for setting, each in rank.items()} for rank in results]


def test_a_healthy_job_gives_the_plain_results_and_a_routine_overflow_is_no_fault(run):
    program = ZERO, *REPLAYED, "fp16", "zero3"
    text, results = run("check", "--strict", *program)
    assert results == run("python", *program)[1]
    assert (overflows := results[0]["fp16"]["skipped"]) > 0
    assert text.count(f"checked 42 updates (a loss scaler skipped {overflows}): no NaN or Inf reached") == 2


def test_a_nan_is_named_with_its_step_and_rank_and_its_update_is_left_out(run, tmp_path):
    program = ZERO, *REPLAYED, "zero3", "--bad-step=3"
    text, results = run("check", "--on-fault=skip", "--report=report.json", *program, status=1)
    assert losses(results) == losses(run("python", *program, "--leave-out")[1])
    assert "born in sqrt (backward) at step 3 on rank 1" in text and "It is in row 2 of the batch" in text
    assert "came again at step 27, 5 times so far" in text
    last = faults(tmp_path)[-1]
    assert (last["step"], last["origin"]["rank"], last["reached"]) == (33, 1, "first.weight.grad")
    assert "ZeRO-3" in last["caveat"] and "--trace-ops" in last["caveat"]


@pytest.mark.parametrize(("root_of", "phase"), [(0, "backward"), (-1, "forward")])
def test_tracing_names_the_line_under_zero_3(run, tmp_path, root_of, phase):
    flags = "--trace-ops", "--on-fault=skip", "--report=report.json"
    run("check", *flags, ZERO, "zero3", "--bad-step=3", f"--root-of={root_of}", status=1)
    (fault,) = faults(tmp_path)
    origin = fault["origin"]
    assert (fault["step"], origin["rank"], origin["op"], origin["phase"]) == (3, 1, "sqrt", phase)
    assert origin["source"].endswith("# origin") and fault["caveat"] is None
