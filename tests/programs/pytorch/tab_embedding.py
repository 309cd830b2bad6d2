"""Five updates of one row of a large embedding."""

import torch

model = torch.nn.Embedding(10_000, 32)
torch.nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), 0.25)
for step in range(5):
    optimizer.zero_grad()
    model(torch.tensor([7_000])).sum().backward()
    optimizer.step()
