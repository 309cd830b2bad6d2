"""Buffers of every kind under two optimizers. It prints whether steps with a NaN have left no trace in them."""

import json

import torch
from torch import nn


class Averages(nn.Module):
    def __init__(self):
        super().__init__()
        for name, value in {"in_place": torch.zeros(2), "replaced": torch.zeros(2), "late": None}.items():
            self.register_buffer(name, value)
        self.register_buffer("constant", torch.ones(1).expand(3))

    def forward(self, x):
        self.in_place.data.lerp_(x.detach().mean(0), 0.1)
        self.replaced = 0.9 * self.replaced + 0.1 * x.detach().mean(0)
        self.late = x.detach().mean(0) if self.late is None else self.late
        return x - self.in_place - self.replaced - self.late


def train(steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), Averages(), nn.BatchNorm1d(2), nn.Linear(2, 1))
    optimizers = [torch.optim.Adam(each.parameters()) for each in (model[:3], model[3])]
    for step in steps:
        x = torch.arange(8.0).reshape(4, 2) + step
        x = (x - 99 * (step % 2 == 0)).sqrt()  # origin
        model(x).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return [each.tolist() for each in model.state_dict().values() if each.is_floating_point()]


print(json.dumps(train(range(6)) == train([1, 3, 5])))
