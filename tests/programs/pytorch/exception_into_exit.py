"""A job whose third batch is too wide, under `hydra` or its `own` handler. A second argument is an address."""

import sys

import torch

import tb_debugger_plugin as tbdbg


def train(config=None):
    model = torch.nn.Sequential(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for width in (4, 4, 5):
        loss = model(torch.ones(2, width)).sum()  # origin
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if sys.argv[2:]:
    tbdbg.attach(sys.argv[2], break_on="exception")
if sys.argv.pop(1) == "hydra":
    import hydra

    hydra.main(version_base=None)(train)()
else:
    try:
        train()
    except RuntimeError:
        sys.exit(75)
