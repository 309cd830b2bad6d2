"""A NaN in the output of a model that is only run is a fault, unless the program cleans it or goes on to train."""

import json

import pytest
from support.harness import PROGRAMS

INFERENCE = PROGRAMS / "pytorch" / "inference.py"
INPUT, OUTPUT = "the model's input", "the model's output"
# For each case, the step, the op, and a name among its inputs.
FAULTS = {
    "only_argmax": (2, "sqrt", INPUT),
    "never_used": (2, "sqrt", INPUT),
    "in_the_last_batch": (3, "sqrt", INPUT),
    "in_a_dict": (2, "sqrt", INPUT),
    "in_a_dataclass": (2, "sqrt", INPUT),
    "sampling_raises": (2, "sqrt", INPUT),
    "optimizer_is_never_used": (0, "sqrt", INPUT),
    "on_a_thread": (2, "sqrt", INPUT),
    "dumps_its_activations": (3, "sqrt", INPUT),
    "infinite_logits": (2, "reciprocal", None),
    "negative_variance": (0, "native_batch_norm", "the output of layer 0"),
    "written_out_norm": (0, "rsqrt", "computed from variance"),
    "sampler_begins_badly": (0, "div", OUTPUT),
    "sampler_goes_wrong": (9, "div", OUTPUT),
    "sampler_ends_badly": (19, "div", OUTPUT),
    "samplers_model_goes_wrong": (10, "div", None),
    "with_a_cache": (19, "reciprocal", None),
}


@pytest.fixture
def run_cases(warm):
    return lambda *cases: {
        x["case"]: x for x in map(json.loads, warm("torch", INFERENCE, *cases).finish().splitlines())
    }


def test_a_bad_output_has_its_step_its_op_and_the_names_of_the_inputs(run_cases):
    results = run_cases(*FAULTS)
    reports = {case: each["report"] for case, each in results.items()}
    assert "intact" in results["dumps_its_activations"]["said"]
    for case, (step, op, label) in FAULTS.items():
        report = reports[case]
        assert (report["step"], report["origin"]["op"], report["caveat"]) == (step, op, None), case
        assert label in [each["label"] for each in report["inputs"]], case
        assert "update" not in report["text"] and report["reached"] == OUTPUT, case
    assert "1 of 4 values of 1.running_var are below 0" in reports["negative_variance"]["cause"]
    assert "ended with RuntimeError" in reports["sampling_raises"]["text"]
    assert "in evaluation batch 2" in reports["optimizer_is_never_used"]["text"]
    assert [each["row"] for each in reports["only_argmax"]["examples"]] == [3]


def test_healthy_programs_are_told_nothing(run_cases):
    lines = INFERENCE.read_text().splitlines()
    cases = [line[4:-3] for line in lines if line.startswith("def healthy")]
    assert {case: (x["report"], x["said"]) for case, x in run_cases(*cases).items()} == dict.fromkeys(cases, (None, ""))


def test_in_a_program_that_trains_a_bad_output_is_a_finding(run_cases):
    results = run_cases("validation", "validation_comes_first", "training")
    for case in ("validation", "validation_comes_first"):
        assert results[case]["report"] is None and "finding unused-nonfinite" in results[case]["said"]
    assert "at step 4, in evaluation batch 2" in results["validation"]["said"]
    assert [each["label"] for each in results["training"]["report"]["inputs"]] == [INPUT]


def test_run_until_nan_stops_at_a_bad_output_and_not_at_a_dummy_pass(board, warm):
    case = INFERENCE, "--bare", "dummy_pass_and_then_a_bad_output"
    program = warm("torch", "tb-debugger", "run", "--address", board.address, *case)
    board.next_stop()
    stop = board.go("until_nonfinite")
    assert (stop["step"], stop["origin"]["is_inference"], stop["origin"]["can_skip"]) == (4, True, False)
    assert board.value("origin.input0", "3").tolist() == [-1] * 4
    board.command("continue")
    program.finish()


@pytest.mark.parametrize(("case", "status"), [("only_argmax", 3), ("healthy", 0)])
def test_the_exit_status_of_a_program_that_never_trains(warm, case, status):
    program = warm("torch", "tb-debugger", "check", "--strict", INFERENCE, "--bare", case)
    program.finish(status)
    assert "the outputs of 4 model calls" in program.stderr and "update" not in program.stderr
