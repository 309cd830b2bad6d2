"""These pieces put a PyTorch program on a GPU, or make the CPU behave like one in a single respect."""

import pytest

CUDA = """
import torch
torch.set_default_device("cuda")
"""
# The debugger treats every tensor as it treats one on an accelerator.
AS_IF_ON_DEVICE = """
from tb_debugger_plugin.adapters.pytorch import memory
memory.is_on_device = lambda tensor: True
"""
# On a GPU, backward passes run on one lasting thread, which is lent the caller's modes. Code that `exec` runs has no
# file, and so is not taken for the user's.
BACKWARD_THREAD = """
exec('''
import concurrent.futures, torch
engine, run_backward = concurrent.futures.ThreadPoolExecutor(1), torch.autograd._engine_run_backward
def on_engine(*args, **kwargs):
    if torch._C._current_graph_task_id() != -1:
        return run_backward(*args, **kwargs)
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    def run():
        list(map(torch._C._push_on_torch_dispatch_stack, modes))
        try:
            return run_backward(*args, **kwargs)
        finally:
            [torch._C._pop_torch_dispatch_stack(None) for _ in modes]
    return engine.submit(run).result()
torch.autograd._engine_run_backward = on_engine
''')
"""
# The efficient kernel pads its second result with +Inf to a multiple of 32.
EFFICIENT_ATTENTION = """
import torch
kernels = torch.library.Library("aten", "IMPL")
def forward(q, k, v, bias, with_sums, *_, **__):
    scores, seed = q @ k.mT / q.shape[-1] ** 0.5, torch.zeros((), dtype=torch.int64)
    sums = torch.nn.functional.pad(scores.logsumexp(-1), (0, -q.shape[-2] % 32), value=torch.inf)
    return scores.softmax(-1) @ v, sums, seed, seed.clone()
def backward(gradient, q, k, v, bias, out, sums, *_, **__):
    scale = q.shape[-1] ** -0.5
    weights = (q @ k.mT * scale - sums[..., : q.shape[-2], None]).exp()
    scores = weights * (gradient @ v.mT - (gradient * out).sum(-1, keepdim=True)) * scale
    return scores @ k, scores.mT @ q, weights.mT @ gradient, None
kernels.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
kernels.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
"""
DATA_PARALLEL = """
import threading, torch
class Broadcast(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, weight: weight.data), staticmethod(lambda ctx, gradient: gradient)
class DataParallel(torch.nn.DataParallel):
    def replica_of(self, module):
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: self.replica_of(child) for name, child in module._modules.items()}
        for name, each in module._parameters.items():
            vars(replica)[name] = None if each is None else Broadcast.apply(each)
        return replica
    def forward(self, z):
        results = {}
        run = lambda place, replica, part: results.update({place: replica(part)})
        threads = [threading.Thread(target=run, args=(place, self.replica_of(self.module), part))
                   for place, part in enumerate(z.chunk(2))]
        [each.start() for each in reversed(threads)]; [each.join() for each in threads]
        return torch.cat([results[0], results[1]])
"""
# A graph runs PyTorch's own Python methods, and a test replaces those of `graph_base` that they end in.
CUDA_GRAPH = """
import functools, torch
class Graph:
    __class__ = torch.cuda.CUDAGraph
    def __getattr__(self, name):
        return None if name.startswith("_") else functools.partial(getattr(torch.cuda.CUDAGraph, name), self)
graph_base = torch.cuda.CUDAGraph.__base__
"""
# One GPU serves as two.
REAL_DATA_PARALLEL = """
DataParallel = lambda model: torch.nn.DataParallel(model, [0, 0])
"""


def cpu_and_gpu(stand_in, real=""):
    """Runs a test with `setting` as the stand-in, and under `make test-gpu` as the real thing."""
    settings = [pytest.param(stand_in, id="stand-in"), pytest.param(CUDA + real, id="cuda", marks=pytest.mark.gpu)]
    return pytest.mark.parametrize("setting", settings)


def on_cpu_and_cuda(stand_in="cpu"):
    """Run a test with `device` as the option for this stand-in, and under `make test-gpu` as that for CUDA."""
    options = [
        pytest.param(f"--device={stand_in}", id="stand-in"),
        pytest.param(ON_CUDA, id="cuda", marks=pytest.mark.gpu),
    ]
    return pytest.mark.parametrize("device", options)


ON_CUDA = "--device=cuda"
SIMULATED = "--device=simulated"
