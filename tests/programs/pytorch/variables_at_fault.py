"""A layer with several variables. The argument is `nan`, `exception` or `healthy`."""

import sys

import torch

case = sys.argv[1]


class Net(torch.nn.Linear):
    def forward(self, x, floor):
        hidden = super().forward(x).abs()
        shifted = hidden * 0 + floor
        scores = shifted @ x if case == "exception" else shifted.log()
        hidden.add_(1)
        return scores.sum() * hidden.sum()


model = Net(2, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
floors = [1.0, 1.0, 3.0, 4.0] if case == "healthy" else [1.0, 1.0, -2.0]
for turn, floor in enumerate(floors):
    loss = model(torch.ones(1, 2), floor)
    loss.backward()
    optimizer.step()
