"""A notebook's first cell, which defines what the later ones use."""

import torch

import tb_debugger_plugin as tbdbg  # noqa: F401


class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.sqrt())


model = Model(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)


def train(*batches):
    for x in batches:
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()


good, bad = torch.ones(3, 2), -torch.ones(3, 2)
