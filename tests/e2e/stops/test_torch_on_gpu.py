"""On an accelerator the debugger must stay small, and must know when not to touch the device."""

import json
import signal

import pytest
from support.harness import PROGRAMS
from support.simulated_gpu import SIMULATED, on_cpu_and_cuda

from tb_debugger_plugin.tensors.limits import DEVICE_BYTES

MANNERS = PROGRAMS / "pytorch" / "gpu_manners.py"


@on_cpu_and_cuda("simulated")
def test_statistics_need_at_most_a_quarter_of_their_tensor_on_top(warm, device):
    shares = warm("torch", MANNERS, "memory_for_statistics", device).result()
    assert len(shares) == 36 and {name: share for name, share in shares.items() if share > 0.25} == {}


def test_copies_that_do_not_fit_the_budget_go_to_the_host_and_are_still_right(board, debug):
    program = debug("torch", MANNERS, arguments=["small_budget", SIMULATED])
    board.next_stop()
    board.get("tab/health")
    board.break_at("7")
    board.go("continue")
    assert board.value("6", "[0]").tolist() == json.loads(program.wait_for("["))
    board.clear_breakpoints()
    board.command("continue")
    assert 40_000 <= program.result() <= 100_000


@pytest.fixture(scope="module")
def plain_peaks():
    """The large job's peak on each device without the debugger, once it has been measured."""
    return {}


@on_cpu_and_cuda("simulated")
@pytest.mark.parametrize("flags", [[], ["--break-on", "nonfinite", "--trace-ops"]], ids=["breakpoint", "traced"])
def test_a_large_job_gives_up_no_more_of_its_device_than_the_budget(board, debug, warm, plain_peaks, device, flags):
    program = debug("torch", MANNERS, arguments=["large_job", device], flags=flags)
    board.next_stop()
    board.get("tab/health")
    board.break_at("loss")
    board.go("continue")
    assert board.query("25", {"type": "statistics"}).summary.min == 0
    board.clear_breakpoints()
    board.command("continue")
    if device not in plain_peaks:
        plain_peaks[device] = warm("torch", MANNERS, "large_job", device).result()
    assert program.result() - plain_peaks[device] <= DEVICE_BYTES


@on_cpu_and_cuda()
def test_a_breakpoint_hits_in_each_replica_and_shows_its_part_of_the_batch(board, debug, device):
    debug("torch", MANNERS, arguments=["replicas", device])
    board.next_stop()
    board.break_at("0")
    assert {board.go("continue")["tensor"] for _ in range(2)} == {"0", "0@2"}
    assert (board.value("0").tolist(), board.value("0@2").tolist()) == ([[0], [1]], [[2], [3]])
    assert "each replica computes a part" in json.dumps(board.state())
    assert board.go("continue")["step"] == 1


@on_cpu_and_cuda()
@pytest.mark.parametrize(("kind", "tensor"), [("gradient", "0.grad"), ("replica", "0")])
def test_ctrl_c_ends_a_pause_on_a_thread_that_the_main_one_waits_for(board, debug, device, kind, tensor):
    program = debug("torch", MANNERS, arguments=["wait_for_a_thread", kind, device])
    board.next_stop()
    board.break_at(tensor)
    board.go("continue")
    program.popen.send_signal(signal.SIGINT)
    assert program.finish() == "interrupted\n"


@on_cpu_and_cuda()
def test_a_device_side_assertion_is_not_called_a_failure_of_the_debugger(warm, device):
    checked = warm("torch", "tb-debugger", "check", MANNERS, "device_side_assertion", device)
    checked.finish(1)
    assert "no NaN or Inf reached" not in checked.stderr and "device-side assert" in checked.stderr


def test_the_debugger_runs_no_op_while_a_cuda_graph_is_captured(modes):
    """A capture would record a copy, and fail at a read."""
    assert "checked 6 updates" in modes.same_in_every_mode("torch", MANNERS, "ops_during_a_capture")


@pytest.mark.gpu
def test_a_compiled_model_that_replays_cuda_graphs_is_checked_and_gives_the_same_numbers(warm):
    program = MANNERS, "compiled_into_cuda_graphs"
    checked = warm("torch", "tb-debugger", "check", "--strict", *program)
    assert checked.finish() == warm("torch", *program).finish()
    assert "checked 6 updates" in checked.stderr
