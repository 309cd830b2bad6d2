"""One of two ranks, of which rank 1 has a bad loss at step 3. Each writes its last weights. Run it under torchrun."""

import argparse
import json
import os

import torch
from torch import nn


class Synced(nn.Linear):
    def forward(self, x):
        mean = x.detach().mean()
        torch.distributed.all_reduce(mean)
        return super().forward(x - mean)


parser = argparse.ArgumentParser()
parser.add_argument("--meeting", help="where the ranks meet, as under srun, which sets no MASTER_ADDR")
parser.add_argument("--finite-gradients", action="store_true", help="spoil only the loss")
parser.add_argument("--collective", action="store_true", help="have a collective op in the model")
parser.add_argument("--healthy-fsdp", action="store_true", help="shard the weights, and have no bad loss")
parser.add_argument("--probe", action="store_true", help="have rank 0 first make an update of its own")
options = parser.parse_args()

if options.meeting:
    torch.distributed.init_process_group("gloo", options.meeting, rank=int(os.environ["SLURM_PROCID"]), world_size=2)
else:
    torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
if options.probe and rank == 0:
    probe = nn.Linear(1, 1)
    probe(torch.ones(1)).backward()
    torch.optim.SGD(probe.parameters(), 0.01).step()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
if options.healthy_fsdp:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[0])
    fully_shard(model)
elif options.collective:
    model(torch.ones(2))
    list(torch.utils.data.DataLoader([1], num_workers=1))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(Synced(2, 2), nn.Linear(2, 1)))
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
try:
    for step in range(6):
        x = torch.full((2, 2), rank + 1.0)
        on = (step, rank) != (3, 1) or options.healthy_fsdp
        loss = model(x).mean() + torch.ones(()) / on if options.finite_gradients else model(x).mean() / on  # origin
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
finally:
    with open(f"weights{rank}.json", "w") as file:
        json.dump([getattr(each, "_local_tensor", each).tolist() for each in model.parameters()], file)
torch.distributed.destroy_process_group()
