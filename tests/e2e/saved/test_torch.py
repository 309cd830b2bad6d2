"""A saved stop of PyTorch is compared with what the program itself computed."""

import numpy as np
import pytest
from support.harness import PROGRAMS
from support.many_cases import run_cases

import tb_debugger_plugin as tbdbg

RESTORED = PROGRAMS / "pytorch" / "restored_stops.py"
CONTENTS = PROGRAMS / "pytorch" / "saved_contents.py"
REPRODUCED = [
    "Job",
    "Accumulation",
    "FirstStep",
    "ScheduleAndTwoGroups",
    "TensorAsTheRate",
    "TiedWeightsAndALayerUsedTwice",
    "FrozenLayerInEvalMode",
    "Compiled",
    "Bfloat16Weights",
    "Autocast",
    "PythonsAndNumPysGenerators",
    "LossByHandThatDraws",
    "SavedFromDDP",  # It comes last, since its process group outlasts it.
]


def fail_and_restore(warm, jobs, **options):
    """Return for each job the result of its failing run, and that of restoring its stop in another process."""
    failed = run_cases(warm, RESTORED, [f"fail {job}" for job in jobs], check=options)
    again = run_cases(warm, RESTORED, [f"restore {job} fail_{job}_stops" for job in jobs])
    return dict(zip(jobs, zip(failed.values(), again.values(), strict=True), strict=True))


def test_a_restored_stop_gives_the_failing_loss_and_the_state_from_before_the_step(warm):
    results = fail_and_restore(warm, REPRODUCED)
    for name, (failed, again) in results.items():
        report, noted, restored = failed["report"], failed["noted"], again["noted"]
        loss = noted["losses"][report["examples"][0]["part"]]
        assert np.isfinite(np.frombuffer(bytes.fromhex(loss))).all() and not restored["is_finite"], name
        assert (restored["loss"], restored["state"]) == (loss, noted["state"]), name
    assert results["Autocast"][1]["stderr"].count("the pass ran under torch.autocast('cpu', torch.bfloat16)") == 1


def test_what_does_not_fit_is_refused_before_anything_changes(warm):
    said = run_cases(warm, RESTORED, ["misfits"])["misfits"]["noted"]
    assert len(said) == 13
    assert {expected: text for expected, text in said.items() if expected not in str(text)} == {}


def test_the_recent_losses_norms_and_rates_are_the_programs(warm):
    features = ["", "clipping", "accumulation", "scaler", "scaler fused", "tensor_rate"]
    features += ["scaler fused clipping", "numpy_rate", "clipping_one_layer"]
    for name, case in run_cases(warm, CONTENTS, [f"recent_steps {each}" for each in features], check={}).items():
        recent = [[each["loss"], each["gradient_norm"], each["learning_rate"]] for each in case["report"]["recent"]]
        assert len(recent) >= 5
        np.testing.assert_allclose(recent, case["noted"]["steps"][:-1], rtol=1e-5, err_msg=name)


def assert_are_of_pass(case, number, names):
    tensors = tbdbg.load(case["report"]["saved"]).tensors
    for name in names:
        np.testing.assert_array_equal(tensors[name], np.float32(case["noted"][name][number]), name)


@pytest.mark.parametrize("trace_ops", [False, True], ids=["replayed", "traced"])
def test_a_stop_has_the_activations_and_gradients_of_the_pass_that_went_wrong(warm, trace_ops):
    cases = [f"{name} {1 if trace_ops else 4}" for name in ("bad_gradient", "bad_loss")]
    for case in run_cases(warm, CONTENTS, cases, check={"trace_ops": trace_ops}).values():
        layers = ["conv", "norm", "drop", "fc"]
        assert len(case["noted"]["conv"]) == (7 if trace_ops else 8)  # What the hooks noted in replays is undone.
        assert_are_of_pass(case, 53 // 8, [*layers, *(f"{each}.grad" for each in layers)])


def test_a_replay_keeps_no_second_set_of_the_weights_gradients(warm):
    stderr = run_cases(warm, CONTENTS, ["count_gradients"], check={})["count_gradients"]["stderr"]
    counts = [line for line in stderr.splitlines() if line.startswith("gradients:")]
    assert counts[0] == "gradients: 2" and set(counts[1:]) == {"gradients: 0"}


RAISING = [
    "error_in_a_layer",
    "error_in_the_loss",
    "error_in_compiled_code",
    "error_in_evaluation",
    "error_in_the_loader",
    "error_between_steps",
]


@pytest.mark.parametrize("break_on", ["exception", "exception,nonfinite"])
def test_an_exceptions_stop_has_the_batch_and_only_the_tensors_on_the_way_to_it(warm, break_on):
    cases = run_cases(warm, CONTENTS, RAISING, check={"break_on": break_on})
    stops = {name: tbdbg.load(each["report"]["saved"]) for name, each in cases.items()}
    assert_are_of_pass(cases["error_in_a_layer"], 6, ["conv", "norm", "drop"])
    assert_are_of_pass(cases["error_in_the_loss"], 6, ["conv", "norm", "drop", "fc"])
    assert_are_of_pass(cases["error_in_evaluation"], 6, ["conv", "norm", "drop"])
    for name in ("error_in_a_layer", "error_in_compiled_code", "error_in_evaluation"):
        assert not {"fc", "output", "loss", "conv.grad"} & set(stops[name].tensors), name
    assert (
        stops["error_in_a_layer"].batch["input"].shape
        == stops["error_in_compiled_code"].batch["input"].shape
        == (8, 1, 8, 7)
    )
    assert stops["error_in_a_layer"].tensors["norm.num_batches_tracked"] == 6
    assert stops["error_in_the_loss"].batch["labels"][5] == stops["error_in_the_loss"].batch["loaded.1"][5] == 10
    assert stops["error_in_the_loss"].tensors["norm.num_batches_tracked"] == 4
    assert cases["error_in_the_loss"]["report"]["examples"] == [{"row": 5, "index": 53, "part": 2}]
    assert cases["error_in_a_layer"]["report"]["examples"] == []
    compiled = cases["error_in_compiled_code"]["report"]
    assert compiled["origin"]["layer"] == "fc" and "[8, 60]" in str(compiled["inputs"])
    for name in ("error_in_the_loader", "error_between_steps"):
        assert not stops[name].batch and "conv" not in stops[name].tensors, name
    assert (
        stops["error_between_steps"].tensors["norm.running_mean"].tolist()
        == cases["error_between_steps"]["noted"]["mean"]
    )


def test_a_stop_at_an_exception_restores_and_raises_again(warm):
    ((failed, again),) = fail_and_restore(warm, ["LabelOutOfRange"], break_on="exception").values()
    assert again["noted"] == {"state": failed["noted"]["state"], "error": failed["report"]["cause"]}
