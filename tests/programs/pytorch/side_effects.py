"""A model that changes all that it can reach. Step 3 has a bad gradient, and only with an argument is it applied."""

import json
import random
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

seen = []
total = 0


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.history = []
        self.sums = torch.zeros(1, dtype=torch.long)
        self.generator = torch.Generator().manual_seed(0)
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("ticks", torch.zeros((), dtype=torch.long))

    def forward(self, z):
        global total
        print("forward")
        self.calls += 1
        total += 1
        self.history.append(random.random() + np.random.rand())
        self.sums.add_(torch.randint(99, [1], generator=self.generator))
        self.ticks += 1
        return F.dropout(self.norm(z), 0.1)


torch.manual_seed(0)
random.seed(0)
np.random.seed(0)
x = torch.randn(6, 8, 4)
model = nn.Sequential(Busy(), nn.Linear(4, 1))
model[1].register_forward_hook(lambda module, given, output: seen.append(output.sum().item()))
other = torch.ones(1, requires_grad=True)
optimizer = torch.optim.Adam(model.parameters())
for step in range(6):
    optimizer.zero_grad()
    (other * 2).sum().backward()
    loss = (model(x[step]) * (step != 3)).square().sum().sqrt()
    loss.backward()
    if step != 3 or sys.argv[1:]:
        optimizer.step()
busy = model[0]
print(json.dumps([seen, total, busy.calls, busy.history, busy.sums.item(), busy.ticks.item(), other.grad.item()]))
print(json.dumps([torch.rand(1).item(), random.random(), np.random.rand(), model[1].weight.tolist()]))
