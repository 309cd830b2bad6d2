"""What the randomly written steps of `test_torch_random_steps.py` are made of."""

import torch
from torch import nn


class Halve(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z / 2)
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


class Stashing(nn.Linear):
    def forward(self, z):
        self.stash = super().forward(z).tanh()
        return {"out": self.stash + 1}


torch.manual_seed(0)
block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
net = nn.ModuleList([nn.Linear(4, 4), block, Stashing(4, 4)])
optimizer = torch.optim.AdamW(net.parameters())
buffer = torch.zeros(6, 4)
total = torch.zeros(())
