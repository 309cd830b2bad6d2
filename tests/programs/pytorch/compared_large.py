"""A model whose tensors are too large for a recording to keep whole. The argument names a change, if there is one."""

import argparse
import resource

import torch

from tb_debugger_plugin.launch import record

parser = argparse.ArgumentParser()
parser.add_argument("change", nargs="?", choices=["weight", "zeroed_weight", "input", "small_budget", "full_disk"])
change = parser.parse_args().change

if change == "small_budget":
    record.BUDGET_BYTES = 1 << 20
if change == "full_disk":
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1000, 700), torch.nn.Linear(700, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
x = torch.randn(3, 100, 1000)
if change == "weight":
    model[0].weight.data[333, 444] += 1e-5
if change == "zeroed_weight":
    model[0].weight.data.zero_()
for step in range(8):
    if step == 1 and change == "input":
        x[1, 57, 1] += 1e-3
    model(x[step % 3]).square().mean().backward()
    optimizer.step()
