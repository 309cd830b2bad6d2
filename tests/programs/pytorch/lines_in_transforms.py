"""A function that runs in a loader's worker, and under the transform that the argument names."""

import sys

import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


def squared(x):
    count = 2
    return x**count


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return squared(torch.full((2,), float(index)))


transform = {
    "none": lambda x, y: y + 1,
    "vmap": lambda x, y: torch.vmap(squared)(y),
    "grad": lambda x, y: torch.func.grad(lambda x: squared(x).sum())(y) * y,
    "jvp": lambda x, y: torch.func.jvp(squared, (y,), (x,))[1],
    "checkpoint": lambda x, y: checkpoint(squared, y, use_reentrant=False),
    "trace": lambda x, y: torch.jit.trace(squared, y, check_trace=False)(y),
}[sys.argv[1]]
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(2):
    for x in DataLoader(Rows(), 2, num_workers=1, multiprocessing_context="fork"):
        y = model(x)
        loss = transform(x, y).sum()
        loss.backward()
        optimizer.step()
print(model[0].weight.tolist())
