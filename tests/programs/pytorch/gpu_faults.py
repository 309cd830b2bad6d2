"""Faults that a GPU could hide or misplace. Each runs with `--device=cuda`, and most with a stand-in too."""

import devices
import numpy as np
import torch
from cases import run_case
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from toy import failing_model, length, mlp, train, vanishing_model, x


def forward_fault_that_only_the_gradients_show():
    model = mlp()

    def compute(step):
        output = model(x[step])
        root = (output + (9 if step != 4 else -9)).sqrt()  # origin
        return torch.where(root.isnan(), output, root).mean()

    train(model, compute)


def through_the_host():
    if not devices.ON_CUDA:
        devices.debuggers_memory().is_on_host = lambda tensor: tensor.dtype == torch.float64
    model = failing_model()
    train(model, lambda step: model(x[step]).double().cpu().mul(2).mean())


def frozen_weight_moved_to_the_device():
    table = np.ones((20, 4))
    table[6, 1] = np.nan
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.from_numpy(table)), nn.Linear(4, 1)).to(x)
    train(model, lambda step: model(torch.tensor([0, step])).mean())


def checkpoint_on_the_backward_thread(reentrant, guilty):
    def inner(z, is_bad):
        for _ in range(20):
            z = (z.abs() * (not is_bad)).sqrt()  # inner origin
        return z

    def outer(z, is_bad):
        for _ in range(20):
            z = (z.abs() * (not is_bad)).sqrt()  # outer origin
        return z

    def compute(step):
        z = outer(model(x[step]), step == 0 and guilty == "outer")
        return checkpoint(inner, z + 1, step == 0 and guilty == "inner", use_reentrant=reentrant).mean()

    devices.run_backward_on_a_thread()
    model = mlp()
    train(model, compute)


def attend(z):
    z = z[None, None]
    return torch.ops.aten._scaled_dot_product_efficient_attention(z, z, z, None, True)[0]


def beside_efficient_attention():
    devices.provide_efficient_attention()
    model = nn.Linear(4, 8)

    def compute(step):
        z = attend(model(x[step]))
        return (z - z.detach() + (step != 4)).sqrt().mean()  # origin

    train(model, compute)


def healthy_efficient_attention():
    from tb_debugger_plugin.adapters.pytorch.origins.provenance import Provenance

    assert hasattr(Provenance, "_copy")
    Provenance._copy = lambda *_: print("copied")
    devices.provide_efficient_attention()
    model = nn.Linear(4, 8)
    train(model, lambda step: attend(model(x[step])).mean())


def in_a_replica():
    class Length(nn.Module):
        def forward(self, z):
            return z.square().sum(-1, keepdim=True).sqrt()  # origin

    x[4, 6] = 0
    train(devices.data_parallel(nn.Sequential(nn.Linear(4, 3, bias=False), Length())))


def graphed_root(example):
    class Root(nn.Module):
        def forward(self, z):
            return (z + 50).sqrt()

    layer = Root()
    if devices.ON_CUDA:
        return torch.cuda.make_graphed_callables(layer, (example.clone().requires_grad_(),))
    graph = devices.Graph()
    given = example.clone()
    got = example.clone()

    def replay(graph):
        got.numpy()[...] = np.sqrt(given.numpy() + 50)

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            given.copy_(z)
            graph.replay()
            return got.clone()

        @staticmethod
        def backward(ctx, gradient):
            graph.replay()
            return gradient

    devices.GraphBase.replay = replay
    layer.forward = Graphed.apply
    return layer


def in_a_cuda_graph():
    model = nn.Linear(4, 4)
    root = graphed_root(x[0])
    train(model, lambda step: root(model(x[step]) - 100 * (step == 4)).mean())


# The rest need a real GPU.


def beside_an_attention_kernel(backend):
    model = nn.Linear(4, 64)

    def compute(step):
        z = model(x[step]).bfloat16()[None, None]
        with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
            z = F.scaled_dot_product_attention(z, z, z, is_causal=True)
        return (z - z.detach() + (step != 4)).sqrt().mean()  # origin

    train(model, compute)


def beside_cudnns_rnn():
    model = nn.LSTM(4, 8, 2)

    def compute(step):
        [torch.full((size,), torch.nan) for size in (1 << 10, 1 << 14, 1 << 17)]  # Leaves NaNs in free memory.
        z = model(x[step])[0]
        return (z - z.detach() + (step != 4)).sqrt().mean()  # origin

    train(model, compute)


def in_a_triton_kernel():
    from triton_root import kernel

    class TritonRoot(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            out = torch.empty_like(z)  # origin
            kernel[(1,)](z, out)
            return out

        backward = staticmethod(lambda ctx, gradient: gradient)

    model = mlp()
    train(model, lambda step: TritonRoot.apply(model(x[step]) + (9 if step != 4 else -9)).mean())


def dropout_under_autocast():
    model = vanishing_model()

    def compute(step):
        with torch.autocast("cuda", torch.bfloat16):
            return length(F.dropout(model(x[step]), 0.1) + (step != 2)).mean()

    train(model, compute)


if __name__ == "__main__":
    run_case(globals())
