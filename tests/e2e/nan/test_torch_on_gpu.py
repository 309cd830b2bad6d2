"""An accelerator changes where ops run and when their results are known. It must not change the origin."""

import pytest
from support.harness import PROGRAMS
from support.simulated_gpu import ON_CUDA, on_cpu_and_cuda

FAULTS = PROGRAMS / "pytorch" / "gpu_faults.py"
OPS = PROGRAMS / "pytorch" / "op_faults.py"


@pytest.fixture(params=[[], ["--trace-ops"]], ids=["replayed", "traced"])
def flags(request):
    return request.param


@on_cpu_and_cuda("simulated")
def test_a_forward_fault_that_only_the_gradients_show_is_called_forward(check_fault, device):
    check_fault(FAULTS, "forward_fault_that_only_the_gradients_show", device, step=4, phase="forward", op="sqrt")


@on_cpu_and_cuda("simulated")
def test_a_nan_that_passes_through_the_host_keeps_its_origin(check_fault, device):
    check_fault(FAULTS, "through_the_host", device, step=5, phase="forward", op="sqrt")


@on_cpu_and_cuda("simulated")
def test_a_sparse_gradient_is_followed_back(check_fault, device):
    check_fault(OPS, "sparse_gradient", device, step=4, phase="backward")


@on_cpu_and_cuda("simulated")
def test_a_frozen_weight_that_was_moved_to_the_device_with_a_nan_is_named(check_fault, device):
    cause = "the weight 0.weight already held 1 NaN"
    check_fault(FAULTS, "frozen_weight_moved_to_the_device", device, step=6, phase="input", cause=cause)


@on_cpu_and_cuda()
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("guilty", ["inner", "outer"])
def test_a_checkpoint_does_not_mix_up_the_lines_of_two_threads(check_fault, device, reentrant, guilty):
    case = "checkpoint_on_the_backward_thread", reentrant, guilty, device
    check_fault(FAULTS, *case, step=0, phase="backward", op="sqrt", mark=f"# {guilty} origin")


@on_cpu_and_cuda()
def test_the_padding_of_efficient_attention_is_not_blamed_for_another_ops_fault(check_fault, device):
    check_fault(FAULTS, "beside_efficient_attention", device, step=4, phase="backward", op="sqrt")


@on_cpu_and_cuda()
def test_a_healthy_step_with_efficient_attention_copies_nothing(check_no_fault, device):
    assert "copied" not in check_no_fault(FAULTS, "healthy_efficient_attention", device)["printed"]


@on_cpu_and_cuda()
def test_a_fault_in_a_replica_names_its_line_and_its_module(check_fault, device):
    assert check_fault(FAULTS, "in_a_replica", device, step=4, phase="backward", op="sqrt")["origin"]["layer"] == "1"


@on_cpu_and_cuda("simulated")
def test_what_a_cuda_graph_computes_is_not_said_to_come_from_outside(check_fault, device):
    caveat = "were not watched"
    check_fault(FAULTS, "in_a_cuda_graph", device, step=4, phase="forward", op="a CUDA graph", caveat=caveat)


def test_a_step_in_any_accelerators_graph_is_a_gap(warm):
    program = warm("torch", "tb-debugger", "check", PROGRAMS / "pytorch" / "kept_state.py", "step_in_a_graph")
    program.finish()
    assert "graph was replayed" in program.stderr


@pytest.mark.gpu
class TestOnlyOnCuda:
    @pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
    def test_no_attention_kernel_is_blamed_for_another_ops_fault(self, check_fault, backend):
        check_fault(FAULTS, "beside_an_attention_kernel", backend, ON_CUDA, step=4, phase="backward", op="sqrt")

    def test_the_scratch_space_of_cudnns_rnn_is_not_blamed(self, check_fault):
        check_fault(FAULTS, "beside_cudnns_rnn", ON_CUDA, step=4, phase="backward", op="sqrt")

    def test_a_triton_kernel_is_blamed_at_the_line_that_allocates_its_output(self, check_fault):
        cause = "bypasses PyTorch's dispatcher"
        check_fault(FAULTS, "in_a_triton_kernel", ON_CUDA, step=4, phase="forward", cause=cause)

    def test_a_replay_draws_the_same_dropout_under_autocast(self, check_fault):
        check_fault(FAULTS, "dropout_under_autocast", ON_CUDA, step=2, phase="backward", op="sqrt")
