"""Three steps that each use one row of a large table. The argument is its number of rows."""

import sys

import torch

rows = int(sys.argv[1]) if sys.argv[1:] else 60_000
model = torch.nn.Sequential(torch.nn.Embedding(rows, 32), torch.nn.ReLU(inplace=True), torch.nn.Linear(32, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.tensor([41_234])).sum().backward()
    optimizer.step()
