"""On an accelerator the debugger must stay small, and must know when not to touch the device."""

import json
import math
import signal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.simulated_gpu import (
    AS_IF_ON_DEVICE,
    BACKWARD_THREAD,
    CUDA,
    CUDA_GRAPH,
    DATA_PARALLEL,
    REAL_DATA_PARALLEL,
    cpu_and_gpu,
)

from tb_debugger_plugin.adapters.pytorch import reductions
from tb_debugger_plugin.tensors.limits import DEVICE_BYTES
from tb_debugger_plugin.tensors.summary import summarize

START = """
import json, torch
from torch import nn
import tb_debugger_plugin as tbdbg
torch.manual_seed(0)
"""
LOOP = """
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(3):
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()
"""

PEAK_ON_CPU = """
def peak(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    sizes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return max(itertools.accumulate(sizes))
"""
PEAK_ON_CUDA = """
def peak(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before
"""


@cpu_and_gpu(AS_IF_ON_DEVICE + PEAK_ON_CPU, PEAK_ON_CUDA)
def test_statistics_need_at_most_a_quarter_of_their_tensor_on_top(warm, script, setting):
    source = """
    import itertools
    from tb_debugger_plugin.adapters.pytorch.values import TorchValue
    shares = {}
    for dtype in (torch.bfloat16, torch.float32, torch.float8_e5m2, torch.complex64):
        whole = torch.ones(1, 2048, 1 << 14 >> dtype.itemsize.bit_length() - 1).to(dtype)
        for layout, tensor in {"whole": whole, "strided": whole.mT[:, 1:]}.items():
            value = TorchValue(tensor)
            works = {"summary": value.summary, "flaws": value.flaws, "norm": value.norm}
            works |= {"saturated": lambda: value.share_outside(-1, 1)} if not dtype.is_complex else {}
            works |= {"update": lambda: value.norm(value)} if dtype.itemsize > 1 else {}
            shares |= {f"{name} {dtype} {layout}": peak(work) / tensor.nbytes for name, work in works.items()}
    print(json.dumps(shares))
    """
    shares = warm("torch", script(setting, START, source)).result()
    assert len(shares) == 36 and {name: share for name, share in shares.items() if share > 0.25} == {}


@settings(max_examples=60)
@given(st.lists(st.integers(1, 7), max_size=4), st.integers(0, 99), st.integers(1, 40), st.booleans())
def test_statistics_taken_in_pieces_equal_those_of_the_whole(shape, seed, piece, is_sparse):
    random = np.random.default_rng(seed)
    special = random.choice([0, np.nan, np.inf, -np.inf, 1e30], shape)
    array = np.where(random.random(shape) < 0.3, special, random.normal(5, 2, shape)).astype("float32").T
    tensor = torch.from_numpy(array)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reductions, "BLOCK", piece)
        got, expected = reductions.summary_of(tensor.to_sparse() if is_sparse else tensor), summarize(array)
        finite = tensor.nan_to_num(1, 2, 3)
        assert reductions.norm_of(finite, finite * 2) == pytest.approx(math.hypot(*finite.flatten().tolist()))
        assert reductions.ends_of(tensor).tolist() == pytest.approx([array.min(), array.max()], nan_ok=True)
    for field in set(expected.__struct_fields__) - ({"bins"} if is_sparse else set()):
        wanted = getattr(expected, field)
        assert getattr(got, field) == (pytest.approx(wanted, rel=1e-9) if type(wanted) is float else wanted), field


def test_copies_that_do_not_fit_the_budget_go_to_the_host_and_are_still_right(board, debug):
    source = """
    import weakref
    memory.KEPT_BYTES, copy_beside, beside, most = 100_000, memory.copy_beside, weakref.WeakValueDictionary(), 0
    def counted(tensor):
        global most
        if (copy := copy_beside(tensor)) is not None:
            beside[id(copy)] = copy
            most = max(most, sum(each.nbytes for each in list(beside.values())))
        return copy
    memory.copy_beside = counted
    model, x = nn.Sequential(*(nn.Linear(100, 100) for _ in range(8))), torch.randn(100, 100)
    print(json.dumps(model[:7](x)[0].tolist()))
    """
    program = debug("torch", AS_IF_ON_DEVICE, START, source, LOOP, "print(most)")
    board.next_stop()
    board.get("tab/health")
    board.break_at("7")
    board.go("continue")
    assert board.value("6", "[0]").tolist() == json.loads(program.wait_for("["))
    board.clear_breakpoints()
    board.command("continue")
    assert 40_000 <= program.result() <= 100_000


# The stand-in has a sixteenth of the sizes. Its host copies are NumPy's, which PyTorch's profiler does not count.
SMALL_DEVICE = """
import numpy as np
memory.KEPT_BYTES, memory.WAITING_BYTES = memory.KEPT_BYTES // 16, memory.WAITING_BYTES // 16
def copy_anywhere(tensor):
    copy = memory.copy_beside(tensor)
    return torch.from_numpy(np.from_dlpack(tensor).copy()) if copy is None else copy
memory.copy_anywhere, width, scale = copy_anywhere, 1024, 16
"""


@cpu_and_gpu(AS_IF_ON_DEVICE + SMALL_DEVICE + PEAK_ON_CPU, PEAK_ON_CUDA + "width, scale = 4096, 1")
@pytest.mark.parametrize("flags", [[], ["--break-on", "nonfinite", "--trace-ops"]], ids=["breakpoint", "traced"])
def test_a_large_job_gives_up_no_more_of_its_device_than_the_budget(board, debug, warm, script, setting, flags):
    source = f"""
    import itertools
    blocks = (layer for _ in range(12) for layer in (nn.Linear(width, width), nn.ReLU(), nn.Tanh()))
    model, x = nn.Sequential(*blocks), torch.randn(width, width)
    print(scale * peak(lambda: exec({LOOP.replace("range(3)", "range(2)")!r}, globals())))
    """
    program = debug("torch", setting, START, source, flags=flags)
    board.next_stop()
    board.get("tab/health")
    board.break_at("loss")
    board.go("continue")
    assert board.query("25", {"type": "statistics"}).summary.min == 0
    board.clear_breakpoints()
    board.command("continue")
    assert program.result() - warm("torch", script(setting, START, source)).result() <= DEVICE_BYTES


@cpu_and_gpu(DATA_PARALLEL, REAL_DATA_PARALLEL)
def test_a_breakpoint_hits_in_each_replica_and_shows_its_part_of_the_batch(board, debug, setting):
    source = """
    model, x = DataParallel(nn.Sequential(nn.ReLU(), nn.Linear(1, 1))), torch.arange(4.0)[:, None]
    """
    debug("torch", setting, START, source, LOOP)
    board.next_stop()
    board.break_at("0")
    assert {board.go("continue")["tensor"] for _ in range(2)} == {"0", "0@2"}
    assert (board.value("0").tolist(), board.value("0@2").tolist()) == ([[0], [1]], [[2], [3]])
    assert "each replica computes a part" in json.dumps(board.state())
    assert board.go("continue")["step"] == 1


@pytest.mark.parametrize(
    ("setting", "model", "tensor"),
    [
        pytest.param(BACKWARD_THREAD, "", "0.grad", id="gradient"),
        pytest.param(DATA_PARALLEL, "DataParallel", "0", id="replica"),
        pytest.param(CUDA, "", "0.grad", id="gradient-cuda", marks=pytest.mark.gpu),
        pytest.param(CUDA + REAL_DATA_PARALLEL, "DataParallel", "0", id="replica-cuda", marks=pytest.mark.gpu),
    ],
)
def test_ctrl_c_ends_a_pause_on_a_thread_that_the_main_one_waits_for(board, debug, setting, model, tensor):
    source = f"model, x = {model}(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))), torch.ones(4, 1)"
    ending = "import threading\n[each.join() for each in threading.enumerate() if each.name.startswith('Thread-')"
    loop = (
        f"try:\n    exec({LOOP!r})\nexcept KeyboardInterrupt:\n    print('interrupted')\n{ending} and not each.daemon]"
    )
    program = debug("torch", setting, START, source, loop)
    board.next_stop()
    board.break_at(tensor)
    board.go("continue")
    program.popen.send_signal(signal.SIGINT)
    assert program.finish() == "interrupted\n"


@cpu_and_gpu(
    """
    import torch
    def failed(*_):
        raise RuntimeError("CUDA error: device-side assert triggered\\nFor debugging, consider more.")
    def fail():
        torch.Tensor.tolist = torch.Tensor.item = failed
    """,
    "fail = lambda: torch.nn.functional.binary_cross_entropy(torch.full((2,), torch.nan), torch.ones(2))",
)
def test_a_device_side_assertion_is_not_called_a_failure_of_the_debugger(warm, script, setting):
    source = """
    model, x = nn.Linear(2, 1), torch.ones(2)
    model.weight.register_post_accumulate_grad_hook(lambda _: [fail()].clear() if step == 1 else None)
    """
    checked = warm("torch", "tb-debugger", "check", script(setting, START, source, LOOP, "x[0].item()"))
    checked.finish(1)
    assert "no NaN or Inf reached" not in checked.stderr and "device-side assert" in checked.stderr


def test_the_debugger_runs_no_op_while_a_cuda_graph_is_captured(modes, script):
    """A capture would record a copy, and fail at a read."""
    source = """
    graph_base.capture_begin = lambda *_, **__: profile.start()
    graph_base.capture_end = lambda *_: profile.stop()
    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(4, 2)
    profile, graph = torch.profiler.profile(), Graph()
    """
    captured = """
    graph.capture_begin()
    optimizer.zero_grad()
    tbdbg.watch("output", model(x * 2)).mean().backward()
    tbdbg.breakpoint()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    graph.capture_end()
    print([each.name for each in profile.events() if each.name.startswith("aten::")])
    """
    assert "checked 6 updates" in modes.same_in_every_mode(
        "torch", script(START, CUDA_GRAPH, source, LOOP, captured, LOOP)
    )


@pytest.mark.gpu
def test_a_compiled_model_that_replays_cuda_graphs_is_checked_and_gives_the_same_numbers(warm, script):
    source = """
    model = torch.compile(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1)).cuda(), mode="reduce-overhead")
    x = torch.randn(4, 8).cuda()
    """
    path = script(START, source, LOOP, LOOP, "print([each.tolist() for each in model.parameters()])")
    checked = warm("torch", "tb-debugger", "check", "--strict", path)
    assert checked.finish() == warm("torch", path).finish()
    assert "checked 6 updates" in checked.stderr
