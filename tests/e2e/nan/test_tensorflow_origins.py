"""The origin of a NaN or Inf in TensorFlow is found in each phase, however the step is written and compiled."""

import numpy as np
import pytest
from support.harness import PROGRAMS
from support.marked_lines import marked_in

STEPS = PROGRAMS / "tensorflow" / "nonfinite_steps.py"
WAYS = ["eager", "graph", "xla"]


@pytest.fixture
def check(checked):
    """Run a case that has a fault, and return its report.

    The origin must be the line that is marked in the case, if it has one, or in the definition that `within` names.
    """

    def run(case, *arguments, step, phase, within=None, op=None, cause=None, caveat=None):
        result = checked("tensorflow", STEPS, case, *arguments, status=3)
        report = result.report
        origin = report["origin"]
        assert (report["step"], origin["phase"]) == (step, phase)
        assert report["chain"][0] == origin
        if (marked := marked_in(STEPS, within or case)) or within:
            assert origin["file"] == str(STEPS)
            assert [origin["line"]] == marked
        assert op is None or origin["op"] == op
        assert cause is None or cause in report["cause"]
        assert report["caveat"] is None if caveat is None else caveat in report["caveat"]
        assert report["weights_changed"] == (phase == "optimizer")
        assert phase == "optimizer" or "finite True" in result.text or "weight" in report["cause"]
        return report

    return run


@pytest.fixture
def only_finding(checked):
    """Run a program that has no fault, and return its one finding, which must be on the marked line of `within`."""

    def run(framework, program, *arguments, within):
        result = checked(framework, program, *arguments)
        assert result.report is None
        (finding,) = result.all_findings
        assert (finding["rule"], finding["file"]) == ("unused-nonfinite", str(program))
        assert [finding["line"]] == marked_in(program, within)
        assert "no NaN or Inf reached" not in result.text
        return finding

    return run


@pytest.mark.parametrize("way", [*WAYS, "four_steps_a_call", "two_xla_steps_a_call"])
def test_a_fault_in_a_layer_is_found_however_fit_is_compiled(check, way):
    cause = "square root of a negative number: 4 of 32"
    report = check("in_a_layer", way, step=5, phase="forward", within="Root", op="Sqrt", cause=cause)
    assert report["reached"] == "loss"


def test_the_origins_inputs_are_saved_beside_the_report(check, tmp_path):
    check("in_a_layer", "graph", "sgd", step=5, phase="forward", within="Root")
    arrays = np.load(tmp_path / "report.npz")
    assert arrays["input0"][3].tolist() == [-50] * 4
    assert np.isnan(arrays["output"]).sum() == 4


@pytest.mark.parametrize(("part", "value"), [("x", "nan"), ("x", "inf"), ("y", "nan")])
def test_bad_data_is_an_input_fault(check, part, value):
    check("in_the_data", part, value, step=3, phase="input", cause="already held 1")


def test_exploding_updates_are_caught_where_they_overflow(check, warm):
    losses = [float(line) for line in warm("tensorflow", STEPS, "exploding_updates").finish().split()]
    check("exploding_updates", step=int(np.argmin(np.isfinite(losses))), phase="forward", cause="overflows float32")


def test_a_label_out_of_range_which_only_xla_lets_pass_is_named(check):
    check("a_label_out_of_range", step=4, phase="forward", cause="1 of 8 labels are outside 0 to 2")


def test_a_nan_that_no_plain_kernel_gives_is_taken_from_xla(check):
    check("only_under_xla", step=2, phase="forward", cause="4 of 32 divisors are 0")


@pytest.mark.parametrize("way", WAYS)
def test_a_backward_fault_names_the_forward_line(check, way):
    report = check("in_the_backward_pass", way, step=2, phase="backward", op="Sqrt", cause="infinite at 0")
    assert report["reached"].endswith("kernel.grad")


@pytest.mark.parametrize("way", WAYS)
def test_a_fault_inside_a_loop_and_a_conditional_is_found(check, way):
    check("in_a_loop_and_a_conditional", way, step=4, phase="forward", op="Exp", cause="exp overflows float32")


def test_a_backward_fault_inside_a_graph_loop_names_the_forward_line(check):
    check("in_the_backward_pass_of_a_graph_loop", step=2, phase="backward")


def test_a_whole_training_loop_inside_one_function_is_counted_step_by_step(check):
    check("with_an_epoch_in_one_function", step=5, phase="forward", within="Root")


@pytest.mark.parametrize("way", WAYS)
def test_a_fault_in_the_optimizer_says_that_the_weights_are_changed(check, way):
    check("in_the_optimizer", way, step=3, phase="optimizer", cause="division of 0 by 0")


@pytest.mark.parametrize("compiled", ["forward", "gradients", "update", "gradients update"])
def test_a_step_that_is_only_partly_compiled_is_traced_across_the_parts(check, compiled):
    check("partly_compiled", *compiled.split(), step=5, phase="forward", within="Root", op="Sqrt")


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_plain_variables_updated_by_hand_are_guarded(check, way):
    check("with_plain_variables", way, step=3, phase="forward", cause="division by 0")


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_a_hand_written_update_is_the_optimizer_phase(check, way):
    check("in_a_hand_written_update", way, step=3, phase="optimizer", op="RealDiv")


@pytest.mark.parametrize(
    ("way", "wiring", "phase"),
    [
        ("graph", "wire_log", "forward"),
        ("graph", "wire_sqrt", "backward"),
        ("eager", "wire_sqrt", "backward"),
        ("graph", "wire_exponential", "forward"),
    ],
)
def test_an_op_of_a_functional_model_is_blamed_on_the_line_that_wired_it(check, way, wiring, phase):
    check("in_a_functional_model", way, wiring, step=5, phase=phase, within=wiring)


def test_an_eager_loop_over_bare_variables_counts_backward_passes(check):
    check("with_bare_variables_and_no_step_call", step=6, phase="backward", op="Sqrt")


def test_the_second_model_of_a_gan_is_guarded_too(check):
    check("in_the_second_model_of_a_gan", step=6, phase="forward")


def test_a_fully_masked_row_is_blamed_and_not_its_mask(check):
    check("a_fully_masked_row", step=2, phase="forward", cause="1 of 8 rows are all -Inf")


def test_mixed_precision_still_catches_a_bad_loss(check):
    check("in_mixed_precision", step=5, phase="forward", within="Root")


def test_a_fault_behind_an_embedding_and_an_lstm_is_found(check):
    check("behind_an_embedding_and_an_lstm", step=2, phase="forward", cause="1 of 8 divisors are 0")


def test_a_replay_that_cannot_reproduce_the_fault_says_so(check):
    check("that_does_not_come_again", step=3, phase="forward", caveat="could not be run again")


def test_mirrored_replicas_are_guarded(check):
    check("on_the_second_replica", step=5, phase="forward", within="Root", op="Sqrt")


@pytest.mark.parametrize(
    "case", ["a_loss_scaler_that_overflows", "seeded_draws", "a_nan_that_reaches_nothing", "a_mask_under_xla"]
)
def test_a_healthy_run_raises_no_alarm_and_keeps_its_losses(checked, warm, case):
    plain = warm("tensorflow", STEPS, case)
    run = checked("tensorflow", STEPS, case)
    assert "no NaN or Inf reached" in run.text
    assert plain.finish()
    np.testing.assert_allclose(np.array(run.printed.split(), float), np.array(plain.stdout.split(), float), rtol=1e-4)


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("tensorflow", "steps_per_execution=3"),
        ("tensorflow", "jit_compile"),
        ("tensorflow", "run_eagerly"),
        ("keras-torch", ""),
    ],
)
def test_a_validation_loss_is_a_finding_with_a_count(only_finding, framework, options):
    program = PROGRAMS / "keras" / "nonfinite_validation.py"
    finding = only_finding(framework, program, *options.split(), within="relative")
    assert (finding["step"], finding["count"]) == (6, 4) and "division by 0" in finding["text"]


@pytest.mark.parametrize("guard", ["skip_backward", "skip_update"])
def test_a_batch_that_an_eager_loop_skips_is_a_finding(only_finding, guard):
    finding = only_finding("tensorflow", STEPS, "in_a_guarded_eager_loop", guard, within="Root")
    assert (finding["step"], finding["count"]) == (5, 1)


def test_a_batch_that_a_function_skips_is_a_finding(only_finding):
    assert only_finding("tensorflow", STEPS, "skipped_in_a_function", within="Root")["count"] == 1


def test_a_batch_that_is_skipped_ahead_of_the_model_is_a_finding(only_finding):
    assert only_finding("tensorflow", STEPS, "skipped_ahead_of_the_model", within="skipped_ahead_of_the_model")


@pytest.mark.parametrize(
    "case",
    ["in_a_guarded_eager_loop exit", "in_a_guarded_eager_loop check_numerics", "with_check_numerics_in_a_function"],
)
def test_a_program_that_dies_of_a_nan_has_a_fault(check, case):
    check(*case.split(), step=5, phase="forward", within="Root", op="Sqrt")


@pytest.mark.parametrize("way", ["graph", "eager"])
def test_a_loss_scaler_stops_being_an_excuse_once_its_scale_is_spent(check, way):
    skipped = 7 if way == "eager" else 6  # A compiled step has lowered the scale already when it is looked at.
    check("at_every_loss_scale", way, step=skipped - 1, phase="backward", cause=f"has skipped {skipped} steps")


@pytest.mark.parametrize("next_stage", ["none", "shuffle", "map"])
def test_a_fault_in_a_map_function_names_its_line(check, next_stage):
    caveat = "another element" if next_stage == "map" else None
    report = check("in_a_map_function", next_stage, step=5, phase="input", op="Log", caveat=caveat)
    assert report["examples"] == [{"row": 3, "index": None, "part": 0}]


def test_eager_training_on_a_worker_thread_is_seen(check):
    check("on_a_worker_thread", step=5, phase="forward", within="Root", op="Sqrt")


def test_a_batch_that_another_thread_prepared_is_followed_there(check):
    check("in_a_batch_from_another_thread", step=5, phase="forward", op="Log")


def test_an_inf_that_enters_batch_norm_is_blamed_on_the_op_that_made_it(check):
    check("ahead_of_batch_norm", step=5, phase="forward", op="Log")


def test_a_nan_that_a_weight_came_with_names_the_weight_and_the_row(check, checked):
    cause = "words/embeddings already held 1 NaN among 320 elements, in row 43"
    check("in_a_loaded_weight", "frozen", step=5, phase="input", cause=cause)
    audited = checked("tensorflow", STEPS, "in_a_loaded_weight", "trainable", status=3).report
    assert audited["step"] == 1 and "words/embeddings already held" in audited["cause"] and "row 43" in audited["cause"]
    assert audited["origin"]["phase"] == "input" and not audited["weights_changed"]


def test_divergence_is_named(check):
    report = check("diverging", step=6, phase="forward", cause="Training has diverged")
    assert "learning rate" in report["remedy"]
