"""Faults whose tensors are all written out, however small. Run the cases with `many_cases.py --check {}`."""

import shutil
from unittest import mock

import torch
from digits import noted
from torch import nn

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.agent import spill

spill.IN_MEMORY_BYTES = 0


def on_a_disk_with_room_for_little():
    model = nn.Sequential(nn.Linear(4, 2**16), nn.Tanh(), nn.Linear(2**16, 1))
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.rand(16, 4)
    x[3, 0] = -1
    model(x.log()).mean().backward()
    with mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(total=2**30, free=12 * 2**20)):
        optimizer.step()


def with_a_sparse_gradient_and_a_permuted_batch():
    table, convolution = nn.Embedding(100, 64, sparse=True), nn.Conv2d(3, 4, 1)
    model = nn.ModuleList([convolution, table])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    images = torch.rand(2, 3, 8, 8).to(memory_format=torch.channels_last)
    noted["images"] = images.tolist()
    loss = convolution(images).mean() + (table(torch.tensor([[1], [2]])) * 0).sqrt().sum()
    loss.backward()
    optimizer.step()


class Force(nn.Linear):
    def forward(self, x, labels):
        def energy(x):
            return nn.functional.cross_entropy(nn.Linear.forward(self, x), labels)

        return torch.func.grad(energy)(x)


def raising_inside_a_transform():
    model = nn.ModuleList([nn.Linear(64, 64), Force(64, 4)])
    torch.optim.SGD(model.parameters(), 0.1)
    with tbdbg.check(break_on="exception", save="raised"):
        model[1](model[0](torch.rand(4, 64)), torch.tensor([0, 1, 9, 2]))
