"""Twelve steps of an MLP, healthy or with the fault that one of Health's rules finds: `health_mlp.py CASE`."""

import sys

import torch
from torch import nn
from torch.nn import functional as F


def train(
    depth=1,
    between=nn.Tanh,
    activation=F.relu,
    cut=lambda x: x,
    gain=1,
    bias=0,
    untrained=0,
    target_shape=(32, 1),
    kept=lambda loss: loss.item(),
    prepare=lambda first: None,
):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(8, 16)  # first
            self.middle = nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(16, 16), between())))
            self.last = nn.Linear(16, 1)

        def forward(self, x):
            x = activation(self.first(x))  # first
            return self.last(self.middle(cut(x)))

    torch.manual_seed(0)
    model = Model()
    with torch.no_grad():
        model.first.bias += bias
        for layer in model.middle[::2]:
            layer.weight *= gain
    prepare(model.first)
    optimizer = torch.optim.Adam(list(model.parameters())[untrained:], 1e-4)
    total = 0
    for _ in range(12):
        x = torch.randn(32, 8)
        loss = F.mse_loss(model(x), x[:, 0].reshape(target_shape))  # loss
        optimizer.zero_grad()
        loss.backward()  # backward
        optimizer.step()
        total += kept(loss)


def pile_up(layer):
    layer.weight.grad = torch.full_like(layer.weight, 1e4)


CASES = {
    "healthy": {},
    "frozen": {"prepare": lambda first: first.requires_grad_(False)},
    "dead_relu": {"bias": -20},
    "saturated": {"activation": torch.tanh, "bias": 9},
    "vanishing_gradient": {"depth": 10, "between": nn.Sigmoid},
    "exploding_gradient": {"depth": 6, "between": nn.Identity, "gain": 8},
    "no_gradient": {"cut": torch.detach},
    "never_changes": {"untrained": 2},
    "piled_up_on_a_forgotten_weight": {"untrained": 2, "prepare": pile_up},
    "broadcast_loss": {"target_shape": (32,)},
    "growing_graph": {"kept": lambda loss: loss},
}

if __name__ == "__main__":
    train(**CASES[sys.argv[1]])
