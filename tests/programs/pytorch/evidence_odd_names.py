"""A job that puts its first argument, a folder's name, into a layer's name, a variable and an exception."""

import os
import sys

import torch

name = sys.argv[1]
torch.manual_seed(0)
model = torch.nn.Sequential()
model.add_module(name, torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
files = {name: name}
os.chdir(name)
for _ in range(4):
    optimizer.zero_grad()
    model(torch.ones(3, 2)).sum().backward()
    optimizer.step()
raise ValueError(f"cannot decode {name}")
