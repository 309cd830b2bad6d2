"""The runs differ in their structure or their schedule, which `diff` has to see through."""

import pytest
from support.compared_jobs import PLANTS, line_named
from support.harness import PROGRAMS

SEQUENTIAL = PROGRAMS / "pytorch" / "compared_sequential.py"
BARE_JAX = PROGRAMS / "jax" / "compared_bare.py"


def test_renamed_layers_are_matched_and_named_as_each_run_has_them(variant, baseline, diff):
    assert diff(baseline("torch"), variant("renamed")).report["identical"]
    answer = diff(baseline("torch"), variant("renamed", PLANTS["activation"].option))
    assert (answer.report["details"]["a"]["tensor"], answer.where[2]) == ("act", "kink")
    assert "It is a ReLU in A and a GELU in B." in answer.text and "hidden.weight is first.weight in B" in answer.text


def test_a_model_in_ddp_and_compiled_is_the_same_model(variant, baseline, diff):
    answer = diff(baseline("torch"), variant("compiled_ddp"))
    assert "The runs are bit-identical." in answer.text and "B: torch.compile was off" in answer.text


def test_layers_that_shift_the_numbers_of_a_sequential_are_listed_and_passed_over(baseline, record, diff):
    plain = baseline("torch", program=SEQUENTIAL)
    for answer, run in [
        (diff(plain, padded := record("torch", "--padded", program=SEQUENTIAL)), "B"),
        (diff(padded, plain), "A"),
    ]:
        assert answer.report["identical"]
        assert answer.report["sections"][f"Not matched in {run}"] == ["1 (Identity, [8, 16])", "2 (Dropout, [8, 16])"]

    answer = diff(plain, record("torch", "--tanh", program=SEQUENTIAL))
    assert (answer.report["details"]["a"]["tensor"], answer.where[2]) == ("2", "3")
    assert "Only B has the layer 2 " in answer.text and "The layer's input differed already" in answer.text


def test_a_change_between_layers_is_blamed_on_the_code_ahead_of_the_next(variant, baseline, diff):
    answer = diff(baseline("torch"), changed := variant("tanh_ahead_of_head"))
    assert (answer.where, answer.report["first"]["line"]) == (
        (0, "forward", "head"),
        line_named(changed.program, "head"),
    )
    assert "The code ahead of this layer computes something else." in answer.text
    assert "The last tensor that agreed is shift" in answer.text


def test_accumulation_is_compared_with_one_batch(baseline, record, diff):
    whole = baseline("torch", program=SEQUENTIAL)
    answer = diff(whole, record("torch", "--passes=2", program=SEQUENTIAL))
    assert answer.status == 0 and "different numbers of passes" in answer.text
    answer = diff(whole, record("torch", "--passes=2", "--unscaled", program=SEQUENTIAL))
    assert answer.where[:2] == (0, "backward") and "B's gradient is 2 times A's" in answer.text


def test_validation_and_a_call_ahead_of_the_optimizer_change_nothing(variant, baseline, diff):
    answer = diff(baseline("torch"), variant("validation"))
    assert "The runs are bit-identical." in answer.text and "steps 0 to 2" in answer.text
    for calls in (1, 5):
        early = variant("calls_ahead_of_optimizer", f"--calls={calls}")
        assert "The runs are bit-identical." in diff(baseline("torch"), early).text


def test_a_model_that_is_left_in_eval_mode_is_caught_at_its_dropout(variant, record, diff):
    answer = diff(record("torch", "--dropout=0.3"), variant("left_in_eval_mode", "--dropout=0.3"))
    assert answer.where == (1, "forward", "drop") and "Only A draws random numbers here" in answer.text


@pytest.mark.parametrize(
    ("change", "where", "words"),
    [
        ("--rate=3e-2", (0, "optimizer", "hidden.weight"), "B's update is 3 times A's"),
        ("no_zero_grad", (1, "backward", "hidden.weight.grad"), "Look at zero_grad"),
        ("label_smoothing", (0, "forward", "loss"), "leads to this loss"),
        ("reversed_labels", (0, "input", "labels"), "in another order"),
        ("only_head_optimized", (0, "backward", "hidden.weight.grad"), "optimizer was not given it"),
        ("edited_bias", (1, "initial", "head.bias"), "changed them after the update"),
        ("--shift=nan", (0, "forward", "shift"), "NaN or Inf: 0 in A and "),
        ("--width=48", (0, "initial", "hidden.weight"), "[48, 12] in B"),
    ],
    ids=["rate", "zero_grad", "loss", "labels", "optimizer's weights", "edit", "NaN", "width"],
)
def test_other_everyday_bugs_are_found(variant, baseline, record, diff, change, where, words):
    answer = diff(baseline("torch"), record("torch", change) if change.startswith("--") else variant(change))
    assert answer.where == where and words in answer.text


def test_a_resumed_run_is_laid_beside_the_steps_that_it_repeats(variant, diff):
    whole = variant("saving", steps="3:7")
    resumed = diff(whole, variant("resumed"))
    assert resumed.report["identical"] and "in steps 4 to 6 of A and steps 0 to 2 of B" in resumed.text

    answer = diff(whole, variant("resumed", "--lose-state"))
    assert (answer.report["details"]["a"]["step"], answer.where[:2]) == (4, (0, "optimizer"))
    assert "Was its state lost at a resume?" in answer.text


def test_a_loss_scale_is_no_difference(variant, baseline, diff):
    assert diff(baseline("torch"), variant("loss_scale")).status == 0


def test_a_bias_that_only_rounding_moves_is_no_difference(variant, diff):
    """Ahead of a batch normalisation its gradient is 0 but for rounding, which Adam turns into steps."""
    first = variant("batch_norm", steps="8")
    assert diff(first, variant("batch_norm", "--shift=reordered", steps="8")).status == 0
    assert diff(first, variant("batch_norm", "--shift=reordered", PLANTS["weight decay"].option)).where[:2] == (
        0,
        "optimizer",
    )
    assert diff(first, variant("batch_norm", "--momentum=0.2")).where[2] == "norm.running_mean"


def test_updates_without_an_optimizer_are_recorded(variant, diff):
    with_sgd = variant("sgd", "--rate=0.1")
    assert diff(with_sgd, variant("sgd_by_hand", "--rate=0.1")).status == 0
    assert diff(with_sgd, variant("sgd_by_hand", "--rate=0.2")).where[:2] == (0, "optimizer")


def test_a_tolerance_lets_a_small_difference_pass(baseline, record, diff):
    changed = record("torch", "--eps=1e-4")
    assert diff(baseline("torch"), changed, tolerance=1e-5).where == (0, "forward", "norm")
    answer = diff(baseline("torch"), changed, tolerance=1e-3)
    assert answer.status == 0 and "No difference beyond the tolerance of 0.001" in answer.text


def test_weights_in_bfloat16_are_no_difference_but_lost_updates_are_said(variant, record, diff):
    answer = diff(record("torch", "--rate=1e-3"), variant("bfloat16_weights", "--rate=1e-3"))
    assert answer.status == 0 and "In B, norm.weight never changed" in answer.text


def test_a_model_that_is_built_again_and_loaded_within_a_run_is_the_same_model(variant, baseline, diff):
    assert diff(baseline("torch"), variant("rebuilt")).report["identical"]
    assert diff(baseline("torch"), variant("rebuilt", "--lose-state")).where == (1, "optimizer", "hidden.weight")


def test_watched_tensors_stand_in_for_layers_in_bare_jax(record, diff):
    answer = diff(*(record("jax", "watched", each, program=BARE_JAX) for each in ("relu", "gelu")))
    assert (answer.where, answer.report["first"]["line"]) == ((0, "forward", "hidden"), line_named(BARE_JAX, "watch"))


def test_in_bare_jax_a_small_weight_is_not_measured_against_a_large_one(record, diff):
    answer = diff(*(record("jax", "small_beside_large", each, program=BARE_JAX, steps="1:3") for each in (1, 1.01)))
    assert answer.where == (1, "initial", "small") and "parted before the recordings begin" in answer.text
