"""Unusual modules, and unusual things to do to them."""

import copy
import io
import pickle
import sys
import warnings

import torch
from cases import run_case
from three_steps import mlp, show, train, x, y
from torch import nn
from torch.nn.utils import parametrizations, prune


def recursion():
    model = mlp()

    class Tree(nn.Module):
        def __init__(self, leaf):
            super().__init__()
            self.leaf = leaf

        def forward(self, z, depth):
            return self.leaf(self(z, depth - 1) if depth else z)

    train(model)
    show(Tree(nn.Tanh())(x[0], 220))
    model = Tree(nn.Linear(4, 4))
    train(model, lambda step: model(x[step], 220).mean())
    try:
        model(x[0], -1)
    except RecursionError:
        print("too deep")


def own_recursion_limit():
    model = mlp()
    sys.setrecursionlimit(300)

    def descend(depth, step):
        return descend(depth - 1, step) if depth else model(x[step]).mean()

    optimizer = torch.optim.SGD(model.parameters())
    train(model, lambda step: descend(263, step), optimizer)
    print(sys.getrecursionlimit())


def swap_tensors():
    model = mlp()
    train(model)
    torch.__future__.set_swap_module_params_on_conversion(True)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    model.double()
    rows = x.double()
    train(model, x=rows, y=y.double())
    with torch.no_grad():
        first, second = model(rows[0]), model(rows[1])
    torch.utils.swap_tensors(first, second)
    show(first)


def lazy():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Linear(3, 1))
    train(model)


def parametrized_and_pruned():
    model = mlp()
    parametrizations.spectral_norm(model[0])
    train(model)
    prune.l1_unstructured(model[2], "weight", 0.5)
    train(model)


def surgery():
    model = mlp()
    train(model)
    model[2] = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model[0].weight.data = torch.ones(4, 4)
    train(model)
    model.double()
    train(model, lambda step: model(x[step].double()).mean())


def save_and_load():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer=optimizer)
    torch.save([model, optimizer, model(x[0])], file := io.BytesIO())
    print(len(file.getvalue()))
    file.seek(0)
    model, optimizer, _ = torch.load(file, weights_only=False)
    train(model, optimizer=optimizer)


def pickled_functions():
    model = mlp()
    train(model)
    functions = torch.autograd.grad, nn.utils.clip_grad_norm_, torch.compile, torch.optim.Adam.step
    print([pickle.loads(pickle.dumps(each)) is each for each in functions])


def odd_arguments():
    model = mlp()

    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = model

        def __eq__(self, other):
            raise TypeError

        def __len__(self):
            return 0

        __hash__ = nn.Module.__hash__

        def forward(self, rows, loop, *, module, layer, args):
            result = {1: self.net(torch.stack(list(rows))), "nothing": None}
            result["itself"] = result
            return result

    odd = Odd()
    loop = []
    loop.append(loop)
    train(model, lambda step: odd(iter(x[step]), loop, module=1, layer=2, args=3)[1].mean())


def caught_errors():
    model = mlp()

    def compute(step):
        for attempt in (lambda: model(x[step].T), lambda: model(x[step]).backward(), lambda: x[step] @ x[step]):
            try:
                attempt()
            except RuntimeError as error:
                print(error)
        return model(x[step]).mean()

    train(model, compute)


def warnings_as_errors():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    train(model, optimizer=optimizer)
    warnings.simplefilter("error")
    scheduler.step()
    train(model, optimizer=optimizer)


def many_loose_modules():
    model = mlp()
    layers = [nn.Linear(4, 4) for _ in range(30)]
    weights = [each for layer in layers for each in layer.parameters()]
    train(model, lambda step: sum(layer(x[step]).mean() for layer in layers), torch.optim.SGD(weights))


if __name__ == "__main__":
    run_case(globals())
