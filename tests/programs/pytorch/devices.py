"""Stand-ins that make the CPU behave like a GPU in one respect each. Under `--device=cuda` they give the real thing."""

import concurrent.futures
import functools
import threading
import types

import torch
from cases import command_line
from torch import nn

ON_CUDA = command_line().device == "cuda"


def use_device():
    """Obey `--device`. On the simulated one, the debugger treats every tensor as it treats one on an accelerator."""
    if ON_CUDA:
        torch.set_default_device("cuda")
    elif command_line().device == "simulated":
        debuggers_memory().is_on_host = lambda tensor: False


def debuggers_memory():
    """Return the module that holds the debugger's budget on a device. Other programs need not import the adapter."""
    from tb_debugger_plugin.adapters.pytorch import memory

    return memory


def run_backward_on_a_thread():
    """On a GPU, backward passes run on one lasting thread, which is lent the caller's modes."""
    if ON_CUDA:
        return
    engine = concurrent.futures.ThreadPoolExecutor(1)
    run_backward = torch.autograd._engine_run_backward

    def run_with(modes, args, kwargs):
        for mode in modes:
            torch._C._push_on_torch_dispatch_stack(mode)
        try:
            return run_backward(*args, **kwargs)
        finally:
            for _ in modes:
                torch._C._pop_torch_dispatch_stack(None)

    def on_engine(*args, **kwargs):
        if torch._C._current_graph_task_id() != -1:
            return run_backward(*args, **kwargs)
        modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        return engine.submit(run_with, modes, args, kwargs).result()

    for function in (run_with, on_engine):  # Code that has no file is not taken for the user's.
        function.__code__ = function.__code__.replace(co_filename="<string>")
    torch.autograd._engine_run_backward = on_engine


def provide_efficient_attention():
    """The efficient kernel pads its second result with +Inf to a multiple of 32."""
    global _kernels  # They are registered for as long as the library lives.
    if not ON_CUDA:
        _kernels = torch.library.Library("aten", "IMPL")
        _kernels.impl("_scaled_dot_product_efficient_attention", _attention, "CPU")
        _kernels.impl("_scaled_dot_product_efficient_attention_backward", _attention_backward, "CPU")


def _attention(q, k, v, *_, **__):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    seed = torch.zeros((), dtype=torch.int64)
    sums = nn.functional.pad(scores.logsumexp(-1), (0, -q.shape[-2] % 32), value=torch.inf)
    return scores.softmax(-1) @ v, sums, seed, seed.clone()


def _attention_backward(gradient, q, k, v, bias, out, sums, *_, **__):
    scale = q.shape[-1] ** -0.5
    weights = (q @ k.mT * scale - sums[..., : q.shape[-2], None]).exp()
    scores = weights * (gradient @ v.mT - (gradient * out).sum(-1, keepdim=True)) * scale
    return scores @ k, scores.mT @ q, weights.mT @ gradient, None


def data_parallel(model):
    """Return the model with two replicas. One GPU serves as two."""
    return nn.DataParallel(model, [0, 0]) if ON_CUDA else DataParallel(model)


class Broadcast(torch.autograd.Function):
    forward = staticmethod(lambda ctx, weight: weight.data)
    backward = staticmethod(lambda ctx, gradient: gradient)


class DataParallel(nn.DataParallel):
    def replica_of(self, module):
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: self.replica_of(child) for name, child in module._modules.items()}
        for name, each in module._parameters.items():
            vars(replica)[name] = None if each is None else Broadcast.apply(each)
        return replica

    def forward(self, z):
        results = {}

        def run(place, replica, part):
            results[place] = replica(part)

        threads = [
            threading.Thread(target=run, args=(place, self.replica_of(self.module), part))
            for place, part in enumerate(z.chunk(2))
        ]
        for thread in reversed(threads):
            thread.start()
        for thread in threads:
            thread.join()
        return torch.cat([results[0], results[1]])


GraphBase = torch.cuda.CUDAGraph.__base__


class Graph:
    """A CUDA graph that runs PyTorch's own Python methods. A case replaces those of `GraphBase` that they end in."""

    __class__ = torch.cuda.CUDAGraph

    _has_graph_exec = _keep_graph = True
    _retained = types.SimpleNamespace(sync_before_fire=False)

    def __init__(self):
        torch.cuda.current_device = lambda: 0
        GraphBase.capture_end_pre = lambda graph: GraphBase.capture_end(graph)
        GraphBase.capture_end_post = lambda graph: None

    def _get_rng_state_buffers(self):
        return ()

    def __getattr__(self, name):
        if name.endswith("_hooks"):
            return {}
        return None if name.startswith("_") else functools.partial(getattr(torch.cuda.CUDAGraph, name), self)
