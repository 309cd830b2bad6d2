"""PyTorch's own tracers, compilers and modes."""

import torch
from cases import run_case
from three_steps import device, mlp, show, train, x, y
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode


def profiler():
    model = mlp()
    train(model)
    with torch.profiler.profile(with_stack=True, record_shapes=True, profile_memory=True) as profile:
        train(model)
    print(sum(each.count for each in profile.key_averages() if each.key == "aten::tanh"))


def jit_trace():
    model = mlp()

    class Half(nn.Module):
        def forward(self, z):
            return z * 0.5 + 1

    train(model)
    show(torch.jit.trace(Half(), x[0])(x[1]), torch.jit.trace(lambda z: 2 / z, x[0])(x[1]))
    model = torch.jit.trace(nn.Sequential(model, Half()), x[0])
    train(model)


def jit_script():
    model = mlp()
    function = torch.jit.CompilationUnit("def f(z):\n    return z.tanh() * 2 + 0.5\n").f
    model = torch.jit.script(model)
    train(model, lambda step: function(model(function(x[step]))).mean())
    show(torch.jit.freeze(model.eval())(x[0]))


def scripted_penalty():
    model = mlp()

    @torch.jit.script
    def penalty(output, z):
        gradient = torch.autograd.grad([output.sum()], [z], create_graph=True)[0]
        assert gradient is not None
        return gradient.square().mean()

    train(model, lambda step: penalty(model(z := x[step].clone().requires_grad_()), z))


def export_and_fx():
    model = mlp()
    train(model)
    for strict in (False, True):
        show(torch.export.export(model, (x[0],), strict=strict).module()(x[0]))
    print(torch.fx.symbolic_trace(model).code, make_fx(model)(x[0]).code)
    model = torch.fx.symbolic_trace(model)
    train(model)


def traced_training_step():
    model = mlp()
    train(model)
    print(make_fx(lambda z: torch.autograd.grad(model(z).sum(), list(model.parameters())))(x[0]).code)


def functionalize():
    model = mlp()
    train(model)
    show(torch.func.functionalize(lambda z: model(z.clone().mul_(2)).add_(1))(x[0]))


def fake_and_meta():
    model = mlp()
    train(model)
    for context in (FakeTensorMode(), torch.device("meta")):
        with context:
            other = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
            optimizer = torch.optim.SGD(other.parameters())
            other(torch.ones(2, 4)).sum().backward()
            optimizer.step()
            print(other[0].weight.grad.shape)
    other.to_empty(device=device)
    train(model)


def compiled():
    train(torch.compile(mlp(), backend="aot_eager", fullgraph=True))


def made_inside_compiled_code():
    model = mlp()
    layers = nn.ModuleList(model)

    @torch.compile(backend="eager", fullgraph=True)
    def loss_of(z, target):
        for layer in layers[:2]:
            z = layer(z)
        return nn.MSELoss()(model[2:](z), target)

    train(model, lambda step: loss_of(x[step], y[step]))


def cond():
    model = mlp()
    train(model, lambda step: torch.cond(x[step].sum() > 0, torch.sin, torch.cos, (model(x[step]),)).mean())


def cond_beside_compiled_code():
    model = mlp()
    double = torch.compile(lambda z: z * 2, backend="eager")
    train(model, lambda step: torch.cond(x[step].sum() > 0, torch.sin, torch.cos, (double(model(x[step])),)).mean())


def flop_counter():
    from torch.utils.flop_counter import FlopCounterMode

    model = mlp()
    with FlopCounterMode(display=False) as counter:
        train(model)
    print(counter.get_total_flops())


def own_modes():
    model = mlp()
    seen = []

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.extend(["linear"] * (function is F.linear))
            return function(*args, **(kwargs or {}))

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.extend(["tanh"] * ("tanh" in str(op)))
            return op(*args, **(kwargs or {}))

    with Functions(), Ops(), torch.device(device):
        train(model)
    print(seen)


if __name__ == "__main__":
    run_case(globals())
