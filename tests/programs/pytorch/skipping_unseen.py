"""Has a NaN in steps 2, 5 and 7, and waits for a line of input after each."""

import torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())
for step in range(9):
    if step in (4, 6, 8):
        print("waiting")
        input()
    optimizer.zero_grad()
    model(torch.full((3, 2), -1.0 if step in (2, 5, 7) else 1.0).sqrt()).sum().backward()
    optimizer.step()
