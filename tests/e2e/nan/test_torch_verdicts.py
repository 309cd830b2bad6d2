"""`check` tells a program that dies of a NaN from one that skips it, and from one that it could not see."""

import pytest
from support.harness import PROGRAMS

HANDLED = PROGRAMS / "pytorch" / "handled_nans.py"
OPS = PROGRAMS / "pytorch" / "op_faults.py"
HEALTHY = PROGRAMS / "pytorch" / "healthy_steps.py"
LIGHTNING = PROGRAMS / "pytorch" / "toy_lightning.py"


@pytest.fixture(params=[[], ["--trace-ops"]], ids=["replayed", "traced"])
def flags(request):
    return request.param


@pytest.mark.parametrize("case", ["distribution_raises", "loss_raises", "sampling_raises", "module_asserts"])
def test_a_library_that_raises_on_a_nan_is_a_fault(check_fault, case):
    report = check_fault(HANDLED, case, step=5, phase="forward", op="sqrt")
    assert "The program ended with" in report["text"]


@pytest.mark.parametrize("then", ["exit_with_1", "exit_with_0", "assert_small", "raise"])
def test_a_script_that_gives_up_on_a_bad_loss_is_a_fault(check_fault, then):
    check_fault(HANDLED, "look_at_the_loss", then, step=5, phase="forward", op="sqrt")


def test_strict_clipping_is_a_fault(check_fault):
    check_fault(OPS, "backward_with_strict_clipping", step=2, phase="backward", op="sqrt")


@pytest.mark.parametrize(("kind", "status"), [("file", 1), ("shapes", 1), ("key", 1), ("exit", 7)])
def test_an_unrelated_error_keeps_its_status(check_no_fault, kind, status):
    assert check_no_fault(HANDLED, "unrelated_error", kind, status=status)["findings"] == []


@pytest.mark.parametrize("by", ["value", "isfinite", "comparison", "outputs", "isnan_after_backward", "gradient_norm"])
def test_batches_that_the_script_skips_are_one_finding_with_a_count(check_no_fault, by):
    (finding,) = check_no_fault(HANDLED, "skip_batches", by, 6, 9)["findings"]
    assert (finding["step"], finding["count"], finding["layer"]) == (5, 3, "0")
    assert "square root of a negative number" in finding["text"]


def test_batches_that_are_skipped_ahead_of_the_model_are_counted(check_no_fault):
    assert [each["count"] for each in check_no_fault(HANDLED, "skip_ahead_of_the_model")["findings"]] == [3]


@pytest.mark.parametrize("added_as", ["number", "tensor_in_place", "weighted_tensor", "list"])
def test_a_validation_loss_is_a_finding_however_it_is_added_up(check_no_fault, added_as):
    written = check_no_fault(HANDLED, "bad_validation_loss", added_as)
    (finding,) = written["findings"]
    assert (finding["step"], finding["count"]) == (4, 4) and "an evaluation batch" in finding["text"]
    assert "checked 10 updates and 20 evaluation batches" in written["text"].splitlines()[-1]


def test_a_loss_that_lightning_only_logs_is_a_finding(check_no_fault):
    assert [each["count"] for each in check_no_fault(LIGHTNING, "bad_loss_that_is_only_logged")["findings"]] == [1]


def test_a_loss_that_is_printed_and_then_applied_is_a_fault_and_no_finding(check_fault):
    report = check_fault(HANDLED, "look_at_the_loss", "go_on", step=5, phase="forward")
    assert "finding" not in report["text"]


@pytest.mark.parametrize(
    "case", ["scaler_whose_overflows_are_read", "missing_targets_that_are_masked_first", "guarded_mean_and_a_best_loss"]
)
def test_what_a_healthy_program_does_with_nans_is_no_finding(check_no_fault, case):
    written = check_no_fault(HEALTHY, case, more_flags=["--strict"])
    assert written["findings"] == written["gaps"] == []


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("unseen_in_a_forked_process", "A process that the program started"),
        ("unseen_in_torch_func", "torch.func"),
        ("unseen_in_a_cuda_graph", "CUDA graph"),
    ],
)
@pytest.mark.parametrize("flags", [[]])
def test_training_that_was_not_seen_is_a_gap_beside_any_number_of_checked_steps(check_no_fault, case, name):
    written = check_no_fault(HANDLED, case, more_flags=["--strict"], status=4)
    assert [name in gap for gap in written["gaps"]] == [True] and "not checked in full" in written["text"]


def test_a_run_whose_every_update_a_scaler_skipped_is_not_clean(check_no_fault):
    written = check_no_fault(OPS, "bad_gradient_under_a_scaler", 10)
    assert "skipped every update" in written["gaps"][0] and "a loss scaler skipped 10" in written["text"]


@pytest.mark.parametrize(("own_status", "status"), [(None, 4), (0, 4), (9, 9)])
def test_strict_turns_a_finding_into_status_4_unless_the_script_has_failed(check_no_fault, own_status, status):
    written = check_no_fault(HANDLED, "skip_a_batch_and_exit", own_status, more_flags=["--strict"], status=status)
    assert written["findings"]
