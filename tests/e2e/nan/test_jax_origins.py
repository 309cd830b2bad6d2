"""The origin is found through every kind of control flow, in each phase, and however the step is put together."""

import pytest
from support.harness import PROGRAMS

ODD_FAULTS = PROGRAMS / "jax" / "odd_faults.py"

# Each has the op that it must name, and words of the cause.
CONTROL_FLOW = {
    "in_scan": ("log", "log of 0"),
    "in_scan_backward": ("sqrt", "infinite at 0"),
    "in_while_under_vmap": ("log", "log of 0"),
    "in_cond": ("div", "division by 0"),
    "in_vmap": ("div", "division of 0 by 0"),
    "in_remat": ("norm", "infinite at 0"),
    "masked_in_remat": ("sqrt", "a mask or a selection drops"),
    "in_custom_vjp": ("div", "division by 0"),
    "in_custom_jvp": ("div", "division by 0"),
    "in_a_function_that_is_jitted_and_called_twice": ("log", "log of 0"),
    "in_a_library_function_that_was_traced_for_an_earlier_line": ("std", "infinite at 0"),
    "beside_a_masked_nan": ("log", "log of 0"),
    "a_fully_masked_row": ("softmax", "fully masked row"),
    "a_label_out_of_range": ("take_along_axis", "index out of range"),
}
KINDS_OF_STEP = {
    "without_jit": ("log", "log of 0"),
    "without_jit_around_a_jitted_loss": ("sqrt", "infinite at 0"),
    "with_a_gradient_inside_the_loss": ("div", "division by 0"),
    "with_a_gradient_for_each_example": ("log", "log of 0"),
    "with_micro_batches_in_a_scan": ("log", "log of 0"),
    "with_an_epoch_in_a_jitted_scan": ("log", "log of 0"),
    "with_an_epoch_in_an_eager_scan": ("log", "log of 0"),
    "with_steps_in_a_while_loop": ("log", "log of 0"),
    "in_the_optimizer": ("div", "division of 0 by 0"),
    "in_a_projection_after_the_last_update": ("sqrt", "negative"),
    "in_an_update_that_is_a_call_of_its_own": ("div", "division of 0 by 0"),
    "in_a_buffer_in_the_step_before": ("log", "That was in step 1"),
    "in_equinox": ("div", "division by 0"),
    "in_linen_layers_that_are_scanned_and_recomputed": ("div", "division of 0 by 0"),
}


@pytest.mark.parametrize("cases", [CONTROL_FLOW, KINDS_OF_STEP], ids=["control flow", "kinds of step"])
def test_the_step_the_phase_the_line_and_the_row_are_named(warm, cases):
    for name, report in warm("jax", PROGRAMS / "jax" / "broken_steps.py", *cases).result().items():
        op, cause = cases[name]
        origin = report["origin"]
        assert report["line"].endswith(f"# {origin['phase']}"), name
        assert (report["step"], origin["op"], report["weights_changed"], report["caveat"]) == (2, op, False, None), name
        assert cause in report["cause"], name
        has_no_rows = origin["phase"] == "optimizer" or name.endswith(("steps_in_a_while_loop", "step_before"))
        assert report["rows"] == ([] if has_no_rows else [3]), name


@pytest.mark.parametrize(("updater", "is_too_late"), [("by_hand", True), ("optax", False)])
def test_an_update_outside_jit_is_blamed_without_claiming_to_know_the_op(checked, updater, is_too_late):
    report = checked("jax", ODD_FAULTS, "in_an_update_outside_jit", updater, status=3).report
    assert (report["step"], report["origin"]["phase"], report["weights_changed"]) == (2, "optimizer", is_too_late)
    assert "outside jax.jit" in report["cause"] and "No op computed" not in report["cause"]


def test_a_nan_in_the_batch_names_its_argument_and_its_row(checked):
    report = checked("jax", ODD_FAULTS, "in_the_batch", status=3).report
    assert (report["origin"]["phase"], report["examples"][0]["row"]) == ("input", 1)
    assert "batch/y" in report["cause"] and report["origin"]["source"].endswith("# step")


@pytest.mark.parametrize(("x", "phase"), [(-1, "forward"), (1, "optimizer")])
def test_the_update_is_replayed_only_if_the_fault_is_in_it(checked, x, phase):
    run = checked("jax", ODD_FAULTS, "in_the_pass_or_the_update", x, status=3)
    assert run.report["origin"]["phase"] == phase
    assert ("jit(asin)" in run.text) == (phase == "optimizer")


def test_keras_names_the_example_and_keeps_its_weights_at_a_fault_in_the_first_step(checked):
    run = checked("jax", ODD_FAULTS, "in_the_first_batch_of_keras", status=3)
    assert run.report["examples"][0]["index"] == 13 and run.printed == "[1. 1. 1.]\n"


def test_an_exception_while_tracing_is_a_fault_with_its_line(checked):
    report = checked("jax", ODD_FAULTS, "while_tracing", flags=["--break-on=exception"], status=3).report
    assert (report["kind"], report["step"]) == ("exception", 2) and report["origin"]["source"].endswith("# raises")
