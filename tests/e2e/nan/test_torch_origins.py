"""`check` names the op, the line and the phase in which a PyTorch program's NaN was born."""

import numpy as np
import pytest
from support.harness import PROGRAMS
from support.simulated_gpu import SIMULATED

OPS = PROGRAMS / "pytorch" / "op_faults.py"
UPDATES = PROGRAMS / "pytorch" / "update_faults.py"
INPUTS = PROGRAMS / "pytorch" / "input_faults.py"
HEALTHY = PROGRAMS / "pytorch" / "healthy_steps.py"
LIGHTNING = PROGRAMS / "pytorch" / "toy_lightning.py"
GPT2 = PROGRAMS / "pytorch" / "toy_gpt2.py"
KERAS = PROGRAMS / "pytorch" / "toy_keras.py"


@pytest.fixture(params=[[], ["--trace-ops"]], ids=["replayed", "traced"])
def flags(request):
    return request.param


@pytest.mark.parametrize("device", ["--device=cpu", SIMULATED], ids=["at once", "late"])
class TestHoweverSumsAreReadBack:
    def test_a_forward_fault_names_its_line_and_its_module(self, check_fault, device, tmp_path):
        report = check_fault(OPS, "forward", device, step=5, phase="forward", op="sqrt", cause="4 of 32")
        assert report["cause"].endswith("The op is in 0.")
        assert report["chain"][-1]["op"] == "mse_loss"
        assert np.load(tmp_path / "report.npz")["input0"][3].tolist() == [-50] * 4

    def test_a_backward_fault_survives_clipping_and_names_the_forward_line(self, check_fault, device):
        check_fault(OPS, "backward_with_clipping", device, step=2, phase="backward", op="sqrt", cause="infinite at 0")

    def test_an_input_overwritten_in_place_on_a_view_is_shown_as_such(self, check_fault, device):
        report = check_fault(OPS, "in_place_on_a_view", device, step=4, phase="forward", op="log_")
        assert report["inputs"][0]["overwritten"]

    @pytest.mark.parametrize("foreach", [False, True])
    def test_a_fault_in_the_optimizer_is_found(self, check_fault, device, foreach):
        cause = "8 of 32 divisors are 0"
        report = check_fault(UPDATES, "adam_without_epsilon", foreach, device, step=0, phase="optimizer", cause=cause)
        assert report["reached"] == "0.weight"

    @pytest.mark.parametrize("mask", ["fill", "add", "where"])
    def test_a_fully_masked_row_is_blamed_and_not_its_mask(self, check_fault, device, mask):
        check_fault(OPS, "fully_masked_row", mask, device, step=6, phase="forward", cause="1 of 8 rows are all -Inf")


@pytest.mark.parametrize("how", ["input", "target", "numpy"])
def test_bad_data_is_an_input_fault(check_fault, how):
    check_fault(INPUTS, "bad_data", how, step=3, phase="input", cause="already held 1")


def test_an_update_is_traced_again_once_a_setting_leaves_the_safe_range(check_fault):
    check_fault(UPDATES, "rate_that_jumps", step=4, phase="optimizer", op="add_")


def test_optimizer_state_spoiled_past_pytorch_is_caught_at_the_next_step(check_fault):
    check_fault(UPDATES, "state_spoiled_through_numpy", step=5, phase="optimizer", op="Adam.step", cause="its state")


@pytest.mark.parametrize("is_in_place", [True, False])
def test_a_hand_written_update_is_the_optimizer_phase(check_fault, is_in_place):
    assert check_fault(UPDATES, "by_hand", is_in_place, step=3, phase="optimizer", op="div")["reached"] == "0.weight"


def test_a_loop_over_bare_tensors_counts_backward_passes(check_fault):
    check_fault(OPS, "bare_tensors", step=6, phase="backward", op="sqrt")


def test_a_weight_spoiled_after_the_update_is_not_called_clean(check_fault):
    check_fault(UPDATES, "constraint_after_the_update", step=4, phase="optimizer", op="div_")


def test_a_gradient_hook_is_blamed_at_its_own_line(check_fault):
    check_fault(OPS, "gradient_hook", step=3, phase="backward", op="div")


@pytest.mark.parametrize("number", ["inf", "nan"])
def test_a_python_number_that_is_not_finite_is_an_input_fault(check_fault, number):
    check_fault(INPUTS, "python_number", number, step=3, phase="input")


def test_a_weight_that_was_loaded_bad_is_named(check_fault):
    check_fault(INPUTS, "weight_loaded_bad", step=0, phase="input", cause="the weight 2.bias already held 1 NaN")


def test_preprocessing_from_many_steps_ago_is_still_blamed(check_fault):
    check_fault(OPS, "preprocessing", step=8, phase="forward", op="div")


def test_accumulated_batches_are_one_step(check_fault):
    check_fault(OPS, "accumulation", step=2, phase="forward")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_code_names_the_forward_line(check_fault, reentrant):
    check_fault(OPS, "checkpointed", reentrant, step=2, phase="backward", op="sqrt")


def test_a_fault_in_a_gradient_penalty_is_found_through_the_double_backward(check_fault):
    check_fault(OPS, "gradient_penalty", step=3, phase="backward", op="sqrt")


def test_the_branch_that_where_drops_is_blamed_for_the_gradient(check_fault):
    check_fault(OPS, "branch_that_where_drops", step=4, phase="forward", op="exp")


def test_a_custom_functions_backward_is_blamed_at_its_own_line(check_fault):
    check_fault(OPS, "custom_backward", step=3, phase="backward", op="div")


def test_a_scaler_does_not_excuse_a_bad_loss_and_its_skipped_steps_count(check_fault):
    check_fault(OPS, "bad_loss_under_a_scaler", step=5, phase="forward", op="sqrt")


def test_sparse_gradients_are_checked(check_fault):
    check_fault(OPS, "sparse_gradient", step=4, phase="backward")


def test_a_loop_without_an_optimizer_counts_model_calls(check_fault):
    check_fault(OPS, "no_optimizer", step=5, phase="forward")


def test_the_second_optimizers_update_belongs_to_the_next_step(check_fault):
    check_fault(OPS, "second_optimizer", step=4, phase="forward", op="div")


def test_an_optimizer_with_a_closure_is_guarded(check_fault):
    check_fault(OPS, "optimizer_with_a_closure", step=5, phase="forward")


def test_a_fault_in_a_compiled_model_has_its_line(check_fault):
    check_fault(OPS, "compiled_model", step=5, phase="forward")


def test_lightnings_trainer_is_guarded(check_fault, flags):
    check_fault(LIGHTNING, "forward_fault", step=5, phase="forward", op="sqrt", imports_late=not flags)


def test_a_transformer_whose_labels_are_all_ignored_is_explained(check_fault):
    check_fault(GPT2, "all_labels_ignored", step=3, phase="forward", cause="16 of 16 targets are ignored")


def test_keras_on_torch_is_guarded(check_fault):
    check_fault(KERAS, "forward_fault", step=5, phase="forward", op="sqrt")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("norm", ["BatchNorm1d", "InstanceNorm1d"])
def test_an_inf_that_enters_a_norm_is_blamed_on_the_op_that_made_it(check_fault, norm, dtype):
    check_fault(OPS, "inf_into_a_norm", norm, dtype, step=3, phase="forward", op="log")


@pytest.mark.parametrize(("is_frozen", "step"), [(True, 6), (False, 0)])
def test_a_nan_that_a_weight_came_with_names_the_weight_and_the_row(check_fault, is_frozen, step):
    cause = "the weight 0.weight already held 1 NaN among 80 elements, in row 6"
    check_fault(INPUTS, "pretrained_embedding", is_frozen, step=step, phase="input", cause=cause)


def test_a_kernel_that_writes_past_the_dispatcher_is_blamed_where_its_output_is_allocated(check_fault):
    check_fault(OPS, "kernel_past_the_dispatcher", step=4, phase="forward", cause="bypasses PyTorch's dispatcher")


@pytest.mark.parametrize("is_compiled", [False, True], ids=["alone", "compiled"])
def test_a_fault_behind_torch_cond_is_found(check_fault, is_compiled):
    check_fault(OPS, "behind_cond", is_compiled, step=1, phase="forward", op="sqrt")


def test_a_function_that_is_run_past_the_tracer_in_an_update_can_still_be_the_origin(check_fault):
    check_fault(UPDATES, "function_past_the_tracer", step=3, phase="optimizer", op="linalg_vector_norm")


def test_an_op_on_a_jagged_tensor_is_seen(check_fault):
    check_fault(OPS, "jagged_tensor", step=4, phase="forward", op="sqrt")


def test_a_scaler_stops_being_an_excuse_once_its_scale_is_spent(check_fault):
    cause = "has skipped 21 steps"
    check_fault(OPS, "bad_gradient_under_a_scaler", 150, step=20, phase="backward", op="sqrt", cause=cause)


@pytest.mark.parametrize(
    ("case", "op"), [("op_in_a_dataset", "div"), ("numpy_in_a_dataset", "numpy.log"), ("op_in_a_collate_fn", "log")]
)
def test_a_fault_in_a_loader_names_its_line_and_its_example(check_fault, case, op):
    report = check_fault(INPUTS, case, step=6, phase="input", op=op)
    assert "example 13 of the DataLoader over Rows" in report["examples_note"]


def test_a_fault_in_a_worker_names_the_loader_and_the_example(check_fault):
    report = check_fault(INPUTS, "op_in_a_worker", step=6, phase="input")
    assert "example 13 of the DataLoader over Rows" in report["examples_note"]
    assert "No op computed" not in report["cause"]


def test_a_fault_in_an_iterable_dataset_names_its_line(check_fault):
    check_fault(INPUTS, "op_in_an_iterable_dataset", step=3, phase="input", op="reciprocal")


@pytest.mark.parametrize(
    ("case", "phase", "cause"),
    [
        ("labels_ignored_by_a_positive_index", "forward", "every label is ignored"),
        ("ctc_input_too_short_for_its_repeats", "forward", "an input length of 3 where the target needs 4"),
        ("repeated_eigenvalues", "backward", "repeated eigenvalues"),
        ("mask_after_the_op", "input", "a mask or a selection drops these elements later"),
        ("divergence", "forward", "Training has diverged"),
    ],
)
def test_the_mistake_is_named_with_its_remedy(check_fault, case, phase, cause):
    report = check_fault(OPS, case, step=4, phase=phase, cause=cause)
    assert f"Remedy: {report['remedy']}" in report["text"]


def test_under_a_trainer_the_layer_and_the_librarys_line_are_given(check_fault, flags):
    report = check_fault(GPT2, "bad_norm_under_a_trainer", step=0, phase="forward", imports_late=not flags)
    origin = report["origin"]
    assert origin["layer"] == "transformer.h.1.ln_2" and origin["library"]["file"].endswith("modeling_gpt2.py")
    assert "self.ln_2(hidden_states)" in report["text"] and "> modeling_gpt2.py:" in report["text"]
    assert any("trainer.py" in frame for frame in origin["stack"])


def test_the_source_is_quoted_as_it_ran(check_fault):
    report = check_fault(OPS, "source_edited_after_its_import", step=4, phase="forward")
    assert report["origin"]["source"] == "return z.sqrt()" and "    return z.sqrt()" in report["text"]


@pytest.mark.parametrize(
    ("path", "case"),
    [
        (HEALTHY, "scaler"),
        (HEALTHY, "fused_scaler"),
        (HEALTHY, "nan_that_reaches_nothing"),
        (HEALTHY, "sum_that_overflows"),
        (HEALTHY, "control_flow_and_tied_weights"),
        (HEALTHY, "vmap"),
        (GPT2, "healthy"),
        (LIGHTNING, "healthy"),
    ],
    ids=lambda each: getattr(each, "stem", each),
)
def test_a_healthy_run_raises_no_alarm_and_is_bit_identical(checked_and_plain, path, case):
    checked, plain = checked_and_plain(path, case)
    assert checked == plain


def test_healthy_keras_on_torch_is_bit_identical(checked_and_plain):
    checked, plain = checked_and_plain(KERAS, "healthy")
    assert checked == plain
