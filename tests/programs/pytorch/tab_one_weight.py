"""Five updates of one layer, with numbers that are exact in binary."""

import torch

model = torch.nn.Sequential()
model.add_module("fc", torch.nn.Linear(2, 1, bias=False))
torch.nn.init.ones_(model.fc.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
for _ in range(5):
    loss = model(torch.ones(4, 2)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
