"""Ranks whose weights may drift apart: `torchrun --nproc-per-node 2 health_ranks.py same_seed|own_seed AVERAGING`.

AVERAGING is `ddp`, `ddp_bypassed`, `by_hand` or `none`. With `same_data` for the seeds, the batches are the same too.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

seeding, averaging = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank if seeding == "own_seed" else 0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
run = nn.parallel.DistributedDataParallel(model) if averaging.startswith("ddp") else model
if averaging == "ddp_bypassed":
    run = run.module
optimizer = torch.optim.SGD(model.parameters(), 0.01)
torch.manual_seed(10 if seeding == "same_data" else 10 + rank)
for _ in range(20):
    optimizer.zero_grad()
    run(torch.randn(8, 4)).square().mean().backward()
    if averaging == "by_hand":
        for each in model.parameters():
            dist.all_reduce(each.grad)
    optimizer.step()
    dist.barrier()
dist.destroy_process_group()
