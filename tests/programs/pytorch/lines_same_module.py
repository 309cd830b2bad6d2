"""Two lines that call the same module."""

import torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(40):
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    with torch.no_grad():
        checked = model(torch.zeros(1, 2))
        total = checked.sum()
