"""Eight steps of Adam on small models. The arguments are a function's name and its own."""

import sys

import torch
from torch import nn

import tb_debugger_plugin as tbdbg


def train(model, compute, rate=lambda step: 0.1):
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for step in range(8):
        optimizer.param_groups[0]["lr"] = rate(step)
        optimizer.zero_grad()
        compute(step).backward()
        optimizer.step()


def linear():
    model = nn.Linear(2, 1)
    train(model, lambda _: model(torch.ones(2)).sum())


def sequential():
    model = nn.Sequential(nn.Linear(2, 1))

    def compute(_):
        return model(torch.ones(2)).sum()  # call

    train(model, compute)


def rate_falls_to_zero():
    model = nn.Linear(2, 1)
    train(model, lambda _: model(torch.ones(2)).sum(), rate=lambda step: 0.1 * (step == 0))


def overwritten():
    model = nn.Sequential(nn.Linear(2, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Linear(8, 1))
    criterion = nn.MSELoss()
    steps = []
    model[3].register_forward_pre_hook(lambda _, inputs: inputs[0].zero_() if steps[-1] == 6 else None)

    def compute(step):
        steps.append(step)
        return criterion(model(torch.randn(4, 2)), torch.full((4, 1), float(step)))

    train(model, compute)


def large(width):
    width = int(width)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(12)))
    train(model, lambda _: model(torch.ones(width)).sum())


def own_labels():
    model = nn.Linear(2, 2)

    def compute(_):
        return nn.functional.cross_entropy(model(torch.ones(1, 2)), tbdbg.watch("labels", torch.tensor([0])) + 1)

    train(model, compute)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](*sys.argv[2:])
