"""Training and evaluation in various orders. The argument is a function's name."""

import gc
import sys

import torch
from torch import nn

import tb_debugger_plugin as tbdbg

model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())


def train(optimizer, steps):
    for _ in range(steps):
        model(torch.ones(1, 2)).sum().backward()
        optimizer.step()


@torch.no_grad()
def evaluate(batches, rows=1):
    for batch in range(batches):
        model(torch.full((rows, 2), float(batch)))


def endless_validation():
    train(torch.optim.SGD(model.parameters()), 2)
    evaluate(10**9)


def validation_first():
    optimizer = torch.optim.SGD(model.parameters())
    evaluate(12)
    train(optimizer, 20)


def batches_ahead_of_optimizer():
    evaluate(12)
    train(torch.optim.SGD(model.parameters()), 20)


def nan_after_early_batches():
    evaluate(12)
    optimizer = torch.optim.SGD(model.parameters())
    train(optimizer, 3)
    model(torch.ones(1, 2)).sum().sub(1e9).log().backward()
    optimizer.step()


def endless_accumulation():
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        model(torch.ones(1, 2)).sum().backward()


def count_kept_batches():
    optimizer = torch.optim.SGD(model.parameters())
    train(optimizer, 1)
    evaluate(200, rows=77)
    print(sum(type(each) is torch.Tensor and each.shape[:1] == (77,) for each in gc.get_objects()))
    train(optimizer, 2)


def sweep():
    global model
    for trial in range(3):
        model = nn.Sequential(nn.Linear(2, 2 + trial))
        train(torch.optim.SGD(model.parameters()), 2)


def watch_ahead_of_batch():
    optimizer = torch.optim.SGD(model.parameters())
    for number, training in enumerate([True, False, False, True]):
        tbdbg.watch("number", torch.tensor(number))
        if training:
            tbdbg.watch("trained", torch.tensor(number))
            train(optimizer, 1)
        else:
            evaluate(1)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
