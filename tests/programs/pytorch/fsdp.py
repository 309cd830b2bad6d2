"""One of two ranks under FSDP. At step 3, rank 1 takes the root of the first row of a table. Run it under torchrun.

Each rank writes its last step, whether that left its shards as they were, and the shards.
"""

import argparse
import json

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("--first-row", type=int, default=0, help="0 spoils the backward pass, and -1 the forward pass")
parser.add_argument("--optimizer", default="Adam")
parser.add_argument("--without-bad-step", action="store_true")
parser.add_argument("--fsdp1", choices=["original", "flat"], help="use FSDP1, with these parameters")
parser.add_argument("--failing-replay", action="store_true", help="have rank 0 run out of memory in a second pass")
parser.add_argument("--steps", type=int, default=6)
options = parser.parse_args()


class Root(nn.Module):
    def forward(self, x):
        if options.failing_replay and rank == 0 and torch._C._len_torch_dispatch_stack():
            raise torch.OutOfMemoryError("out of memory")
        return x.sqrt()  # origin


def shards():
    return [(each if options.fsdp1 else each.to_local()).tolist() for each in model.parameters()]


torch.distributed.init_process_group("gloo")
torch.use_deterministic_algorithms(True)  # Memory that nothing has written to then holds NaNs.
rank = torch.distributed.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(8, 2), Root(), nn.Linear(2, 2))
with torch.no_grad():
    model[0].weight.fill_(1)[0] = options.first_row
if options.fsdp1:
    settings = {"device_id": torch.device("cpu"), "use_orig_params": options.fsdp1 == "original"}
    model[0] = FullyShardedDataParallel(model[0], **settings)
    model = FullyShardedDataParallel(model, **settings)
else:
    fully_shard(model[0])
    fully_shard(model)
optimizer = getattr(torch.optim, options.optimizer)(model.parameters(), 0.01)
try:
    for step in [each for each in range(options.steps) if each != 3 or not options.without_bad_step]:
        before = shards()
        # The bad row is in rank 0's shard, so the gradients that rank 1 keeps can all be finite.
        loss = model(torch.tensor([7, 0 if (step, rank) == (3, 1) else 6])).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
finally:
    with open(f"state{rank}.json", "w") as file:
        json.dump([step, shards() == before, shards()], file)
torch.distributed.destroy_process_group()
