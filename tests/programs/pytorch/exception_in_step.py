"""A job that raises at step 2, of a bad `shape` or `label`, or in a loader's `worker`, as the argument says."""

import sys

import torch
from torch import nn

case = sys.argv[1]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 2, 1)
        self.head = nn.Sequential(nn.Linear(8, 3))

    def forward(self, x):
        x = self.conv(x).flatten(1)
        return self.head(x)  # head


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        x = torch.full((1, 4 + (index > 3 and case == "shape")), float(index))
        x = x.view(3, 3) if index == 5 and case == "worker" else x  # worker
        return x, 7 if index == 5 and case == "label" else 0


model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
workers = {"num_workers": 1, "multiprocessing_context": "fork"} if case == "worker" else {}
for x, y in torch.utils.data.DataLoader(Data(), 2, **workers):
    logits = model(x)
    loss = nn.functional.cross_entropy(logits, y)  # label
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
