"""A rank of a DDP job that attaches to $DEBUGGER_ADDRESS. Rank 1 pauses at step 2, and divides by 0 at step 4.

With the argument `raise`, it raises an exception in place of pausing.
"""

import os
import sys

import torch

import tb_debugger_plugin as tbdbg

tbdbg.attach(os.environ["DEBUGGER_ADDRESS"])
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10):
    scale = torch.tensor(0.0 if (step, rank) == (4, 1) else 1.0)
    output = model(torch.ones(3, 2))
    if (step, rank) == (2, 1):
        if "raise" in sys.argv:
            raise KeyError("no such column")
        tbdbg.breakpoint()
    loss = (output / scale).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
