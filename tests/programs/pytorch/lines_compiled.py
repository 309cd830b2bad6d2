"""A compiled model whose input is the number of the step."""

import torch


class Net(torch.nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).relu()
        return hidden.sum()


model = torch.compile(Net(2, 3), backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for it in range(12):
    model(torch.full((1, 2), float(it))).backward()
    optimizer.step()
