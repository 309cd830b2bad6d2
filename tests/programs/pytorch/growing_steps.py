"""Steps that grow in one way each. It prints how many calls each takes under `check`, at three even sizes.

Each is a generator, which yields its model and then runs its passes.
"""

import contextlib
import cProfile
import gc
import json
import sys

import torch
from torch import nn

import tb_debugger_plugin as tbdbg


class Residual(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(count))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x) / 1000
        return x


class Penalized(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        self.penalty = output.square().mean()
        return output


def with_nan(*shape):
    x = torch.rand(shape)
    x.view(-1)[-1] = torch.nan
    return x


def residual(count):
    model = Residual(10 * count)
    yield model
    model(torch.rand(2, 4)).mean().backward()


def unrolled(count):
    cell, state = nn.RNNCell(4, 4), torch.zeros(2, 4)
    yield cell
    for each in with_nan(2 * count, 2, 4):
        state = cell(each, state)
    state.mean().backward()


def penalties(count):
    model = nn.Sequential(*[Penalized(4, 4) for _ in range(count)])
    yield model
    loss = model(torch.rand(2, 4)).mean() + sum(each.penalty for each in model)
    (-loss.abs()).log().backward()


def accumulated(count):
    model = nn.ModuleList(nn.Linear(4, 4) for _ in range(count))
    yield model
    for layer in model:
        layer(with_nan(2, 4) if layer is model[-1] else torch.rand(2, 4)).mean().backward()


def calls_of(step, count):
    torch.manual_seed(0)
    gc.collect()
    with cProfile.Profile() as profile, contextlib.suppress(tbdbg.Fault), tbdbg.check():
        for model in step(count):
            optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        optimizer.step()
    return sum(each.callcount for each in profile.getstats())


gc.freeze()
steps = [globals()[name] for name in sys.argv[1:]]
print(json.dumps({step.__name__: [calls_of(step, count) for count in (2, 8, 16, 24)][1:] for step in steps}))
