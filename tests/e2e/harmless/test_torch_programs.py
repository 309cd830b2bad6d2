"""Unusual but legal PyTorch programs do the same with the debugger as without it."""

import re

import pytest
from support.frameworks import skip_without_torchscript
from support.harness import PROGRAMS
from support.simulated_gpu import ON_CUDA

INTERRUPTED = PROGRAMS / "pytorch" / "interrupted_training.py"


def cases_of(*topics):
    """Return the program of each case. Every top-level function of these programs is one."""
    paths = [PROGRAMS / "pytorch" / f"unusual_{topic}.py" for topic in topics]
    return {name: path for path in paths for name in re.findall(r"^def (\w+)", path.read_text(), re.MULTILINE)}


CASES = cases_of("differentiation", "tracing", "tensors", "modules", "training")
CASES["freed_at_once"] = PROGRAMS / "pytorch" / "freed_at_once.py"  # It is about top-level variables.
CUDA_CASES = CASES | cases_of("cuda")


def interpreter_for(case):
    return "torch-compiled" if re.search("compiled|^cond|export", case) else "torch"


@pytest.fixture(autouse=True)
def needs_torchscript(request):
    if re.search("jit_|scripted_", request.node.name):
        skip_without_torchscript()


@pytest.mark.parametrize("case", CASES)
def test_a_program_does_the_same_in_every_mode(modes, case):
    modes.same_in_every_mode(interpreter_for(case), CASES[case], case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CUDA_CASES)
def test_a_program_does_the_same_in_every_mode_on_cuda(modes, case):
    modes.same_in_every_mode("torch", CUDA_CASES[case], case, ON_CUDA)


def test_a_program_that_fails_does_so_in_every_mode(modes):
    modes.same_in_every_mode("torch", INTERRUPTED, "exit_with_7", status=7)


@pytest.mark.parametrize("case", ["linear_algebra", "jit_trace", "dual_tensors", "gradcheck", "two_threads", "cond"])
def test_tracing_every_op_changes_nothing_either(warm, case):
    traced = warm(interpreter_for(case), "tb-debugger", "check", "--trace-ops", CASES[case], case)
    assert traced.finish() == warm(interpreter_for(case), CASES[case], case).finish()


@pytest.mark.parametrize("action", ["continue", "detach"])
def test_health_may_stop_sampling_inside_inference_mode(board, debug, action):
    program = debug("torch", INTERRUPTED, arguments=["inference_between_trainings"])
    board.next_stop()
    board.get("tab/health")
    board.break_at("0", condition="step == 3")
    assert board.go("continue")["batch"] == 0
    board.clear_breakpoints()
    board.command(action)
    assert len(program.finish().splitlines()) == 6


def test_check_waits_for_a_thread_that_trains_on_after_the_last_line(warm):
    checked = warm("torch", "tb-debugger", "check", INTERRUPTED, "fault_on_a_thread_that_outlives_the_script")
    checked.finish(3)
    assert "checked 3 updates: stopped at a fault" in checked.stderr
