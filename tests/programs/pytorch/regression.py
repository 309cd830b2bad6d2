"""The regression of `support/flavours.py`, in PyTorch. Options: steps=N, bad=STEP, optimizer=Adam, ballast=ELEMENTS.

Tests copy this file, so it imports no sibling.
"""

import json
import sys

import numpy as np
import torch
from torch import nn

options = dict(each.split("=") for each in sys.argv[1:])
steps = int(options.get("steps", 6))
rng = np.random.default_rng(0)
x, y = rng.normal(size=(6, 4, 3)).astype("float32"), rng.normal(size=(6, 4, 1)).astype("float32")
first, second = rng.normal(size=(3, 5)).astype("float32") / 8, rng.normal(size=(5, 1)).astype("float32") / 8
if "bad" in options:
    x[int(options["bad"]), 2, 1] = -100
losses = []


class Root(nn.Module):
    def forward(self, x):
        return (x + 50).sqrt()  # root


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.root = Root()
        self.hidden = nn.Linear(3, 5, bias=False)
        self.head = nn.Linear(5, 1, bias=False)

    def forward(self, x):
        x = self.root(x)
        x = self.hidden(x)  # hidden
        return self.head(x * 2)


model = Model()
model.hidden.weight.data = torch.tensor(first.T.copy())
model.head.weight.data = torch.tensor(second.T.copy())
if "ballast" in options:
    model.register_buffer("ballast", torch.ones(int(options["ballast"])))
optimizer = getattr(torch.optim, options.get("optimizer", "SGD"))(model.parameters(), 0.001)
for step in range(steps):
    loss = (model(torch.tensor(x[step % 6])) - torch.tensor(y[step % 6])).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(json.dumps({"losses": losses[:6], "weight": model.hidden.weight.T.tolist()}))
