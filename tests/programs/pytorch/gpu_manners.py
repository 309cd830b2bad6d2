"""Programs that see how much of a device the debugger takes, and when it touches it."""

import itertools
import json
import threading
import weakref

import devices
import numpy as np
import torch
from cases import run_case
from torch import nn

import tb_debugger_plugin as tbdbg

devices.use_device()
torch.manual_seed(0)


def train(model, x, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
    return optimizer


def peak(work):
    """Return the most bytes that the work had allocated at once."""
    if devices.ON_CUDA:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    sizes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return max(itertools.accumulate(sizes))


def memory_for_statistics():
    """Print the peak of each reduction, as a share of its tensor."""
    from tb_debugger_plugin.adapters.pytorch.values import TorchValue

    def reductions(tensor):
        value = TorchValue(tensor)
        works = {"summary": value.summary, "flaws": value.flaws, "norm": value.norm}
        works |= {"saturated": lambda: value.share_outside(-1, 1)} if not tensor.dtype.is_complex else {}
        return works | ({"update": lambda: value.norm(value)} if tensor.dtype.itemsize > 1 else {})

    shares = {}
    for dtype in (torch.bfloat16, torch.float32, torch.float8_e5m2, torch.complex64):
        whole = torch.ones(1, 2048, (1 << 14) // dtype.itemsize).to(dtype)
        for layout, tensor in {"whole": whole, "strided": whole.mT[:, 1:]}.items():
            for name, work in reductions(tensor).items():
                shares[f"{name} {dtype} {layout}"] = peak(work) / tensor.nbytes
    print(json.dumps(shares))


def small_budget():
    """Print a row of layer 6, and at the end the most bytes of copies that were on the device at once."""
    memory = devices.debuggers_memory()
    copy_beside = memory.copy_beside
    beside = weakref.WeakValueDictionary()
    totals = [0]

    def counted(tensor):
        if (copy := copy_beside(tensor)) is not None:
            beside[id(copy)] = copy
            totals.append(sum(each.nbytes for each in list(beside.values())))
        return copy

    memory.KEPT_BYTES = 100_000
    memory.copy_beside = counted
    model = nn.Sequential(*(nn.Linear(100, 100) for _ in range(8)))
    x = torch.randn(100, 100)
    print(json.dumps(model[:7](x)[0].tolist()))
    train(model, x)
    print(max(totals))


def shrink_the_device(scale):
    """The host's copies become NumPy's, which PyTorch's profiler does not count."""
    memory = devices.debuggers_memory()

    def copy_anywhere(tensor):
        copy = memory.copy_beside(tensor)
        return torch.from_numpy(np.from_dlpack(tensor).copy()) if copy is None else copy

    memory.KEPT_BYTES //= scale
    memory.WAITING_BYTES //= scale
    memory.copy_anywhere = copy_anywhere


def large_job():
    """Print the peak of two steps. The stand-in has a 64th of the sizes, and scales its result up."""
    width = 4096 if devices.ON_CUDA else 512
    scale = (4096 // width) ** 2
    if not devices.ON_CUDA:
        shrink_the_device(scale)
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(width, width), nn.ReLU(), nn.Tanh())))
    x = torch.randn(width, width)
    print(scale * peak(lambda: train(model, x, steps=2)))


def replicas():
    train(devices.data_parallel(nn.Sequential(nn.ReLU(), nn.Linear(1, 1))), torch.arange(4.0)[:, None])


def wait_for_a_thread(kind):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    if kind == "replica":
        model = devices.data_parallel(model)
    else:
        devices.run_backward_on_a_thread()
    try:
        train(model, torch.ones(4, 1))
    except KeyboardInterrupt:
        print("interrupted")
    for thread in threading.enumerate():
        if thread.name.startswith("Thread-") and not thread.daemon:
            thread.join()


def device_side_assertion():
    def failed(*_):
        raise RuntimeError("CUDA error: device-side assert triggered\nFor debugging, consider more.")

    def fail_at_step_1(weight):
        if next(steps) != 1:
            return
        if devices.ON_CUDA:
            nn.functional.binary_cross_entropy(torch.full((2,), torch.nan), torch.ones(2))
        else:
            torch.Tensor.tolist = torch.Tensor.item = failed

    steps = itertools.count()
    model = nn.Linear(2, 1)
    x = torch.ones(2)
    model.weight.register_post_accumulate_grad_hook(fail_at_step_1)
    train(model, x)
    x[0].item()


def ops_during_a_capture():
    """Print the ops that ran while a graph was being captured."""
    profile = torch.profiler.profile()
    devices.GraphBase.capture_begin = lambda *_, **__: profile.start()
    devices.GraphBase.capture_end = lambda *_: profile.stop()
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    x = torch.randn(4, 2)
    graph = devices.Graph()
    optimizer = train(model, x)
    graph.capture_begin()
    optimizer.zero_grad()
    tbdbg.watch("output", model(x * 2)).mean().backward()
    tbdbg.breakpoint()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    graph.capture_end()
    print([each.name for each in profile.events() if each.name.startswith("aten::")])
    train(model, x)


def compiled_into_cuda_graphs():
    """It needs a real GPU, and leaves the default device as it is."""
    model = torch.compile(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1)).cuda(), mode="reduce-overhead")
    x = torch.randn(4, 8).cuda()
    train(model, x)
    train(model, x)
    print([each.tolist() for each in model.parameters()])


if __name__ == "__main__":
    run_case(globals())
