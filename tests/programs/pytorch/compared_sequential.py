"""A `Sequential` whose layers are renumbered by those put between them, trained in one pass a step or in several."""

import argparse

import torch
from compared_classifier import order, x, y
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--padded", action="store_true", help="add two layers that do nothing")
parser.add_argument("--tanh", action="store_true", help="add a layer that does something")
parser.add_argument("--passes", type=int, default=1)
parser.add_argument("--unscaled", action="store_true", help="forget to divide the loss by the number of passes")
options = parser.parse_args()

torch.manual_seed(1)
layers = [nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)]
if options.padded:
    layers[1:1] = nn.Identity(), nn.Dropout(0.0)
if options.tanh:
    layers.insert(2, nn.Tanh())
model = nn.Sequential(*layers)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for step in range(8):
    optimizer.zero_grad()
    for rows in order[8 * step : 8 * step + 8].reshape(options.passes, -1):
        loss = nn.functional.cross_entropy(model(torch.tensor(x[rows])), torch.tensor(y[rows]).long())
        (loss if options.unscaled else loss * len(rows) / 8).backward()
    optimizer.step()
