"""One of two ranks of a pipeline. Run it under torchrun."""

import argparse

import torch
from torch import nn
from torch.distributed import pipelining

parser = argparse.ArgumentParser()
parser.add_argument("--schedule", default="ScheduleGPipe")
parser.add_argument("--parts", type=int, default=1, help="the stages on each rank")
parser.add_argument("--bad-step", type=int, help="when rank 1 divides by 0")
options = parser.parse_args()


class Part(nn.Linear):
    def forward(self, x):
        return super().forward(x) / (step != options.bad_step or rank != 1)  # origin


torch.distributed.init_process_group("gloo")
torch.use_deterministic_algorithms(True)  # Memory that nothing has written to then holds NaNs.
rank = torch.distributed.get_rank()
torch.manual_seed(0)
parts = [Part(4, 4) for _ in range(options.parts)]
stages = [
    pipelining.PipelineStage(part, rank + 2 * place, 2 * options.parts, torch.device("cpu"))
    for place, part in enumerate(parts)
]
schedule = getattr(pipelining, options.schedule)(stages if stages[1:] else stages[0], 2, nn.functional.mse_loss)
optimizer = torch.optim.SGD(nn.ModuleList(parts).parameters(), 0.1)
losses = []
for step in range(4):
    optimizer.zero_grad()
    if rank:
        schedule.step(target=torch.ones(4, 4), losses=losses)
    else:
        schedule.step(torch.randn(4, 4))
    optimizer.step()
torch.distributed.destroy_process_group()
