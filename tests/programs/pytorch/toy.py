"""Ten batches of a toy regression, with the models and loops that the programs about NaNs share."""

import torch
from devices import use_device
from torch import nn
from torch.nn import functional as F

use_device()
torch.manual_seed(0)
x = torch.randn(10, 8, 4)
y = torch.randn(10, 8, 1)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def adam(model, **options):
    return torch.optim.Adam(model.parameters(), **options)


def mse(model, step):
    return F.mse_loss(model(x[step]), y[step])


def train(model, compute=None, optimizer=None):
    """Run ten steps, and print each loss to the last bit. `compute` makes the loss from the step's number."""
    optimizer = optimizer or adam(model)
    for step in range(10):
        loss = compute(step) if compute else mse(model, step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item().hex())


def train_with_scaler(model, compute=None, optimizer=None, steps=10, reads_norm=False):
    """Train in float16, from a scale so high that the first steps overflow."""
    optimizer = optimizer or adam(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for step in range(steps):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = compute(step) if compute else mse(model, step)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if reads_norm:
            norm.item()
        scaler.step(optimizer)
        scaler.update()
        print(loss.item().hex(), scaler.get_scale())


class Root(nn.Module):
    def forward(self, z):
        return (z + 50).sqrt()  # origin


def failing_model(step=5, has_norm=True):
    """Return a model whose first layer takes the root of a negative number at this step."""
    x[step, 3] = -100
    norm = [nn.BatchNorm1d(8)] if has_norm else []
    return nn.Sequential(Root(), nn.Linear(4, 8), *norm, nn.ReLU(inplace=True), nn.Linear(8, 1))


def vanishing_model():
    """Return a model whose output is 0 at step 2, where `length` has no gradient."""
    x[2] = 0
    return nn.Linear(4, 3, bias=False)


def length(z):
    squares = (z * z).sum(-1)
    return squares.sqrt()  # origin
