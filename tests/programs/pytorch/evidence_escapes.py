"""A layer with control characters in its name overflows, beside a variable of 4 MB."""

import torch

model = torch.nn.Sequential()
data = torch.rand(1000, 1000)
model.add_module("fc\x1b[2J\x9b", torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model[0].weight.data.fill_(3e38)
model(torch.ones(3, 2)).sum().backward()
optimizer.step()
