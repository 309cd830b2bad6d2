"""The data, the model and the loop of the `unusual_*` programs, which are legal PyTorch of a rare kind.

Each of their cases prints its numbers to the last bit, so that a test sees any change that the debugger makes.
"""

import torch
from devices import use_device
from torch import nn
from torch.nn import functional as F

use_device()
torch.manual_seed(0)
x = torch.randn(3, 8, 4)
y = torch.randn(3, 8, 1)
device = x.device.type


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


def show(*tensors):
    print([each.detach().double().flatten().tolist() for each in tensors])


def train(model, compute=None, optimizer=None, x=x, y=y):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        loss = compute(step) if compute else F.mse_loss(model(x[step]), y[step])
        loss.backward()
        optimizer.step()
        show(loss)
