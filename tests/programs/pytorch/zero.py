"""One of two ranks under DeepSpeed, which trains one model for each setting in turn. Run it under torchrun.

At the bad step of each, rank 1 takes the root of 0. Each rank writes its losses, and how often DeepSpeed skipped.
"""

import argparse
import json
import logging
import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from torch import nn

SETTINGS = {
    **{f"zero{stage}": {"zero_optimization": {"stage": stage}, "bf16": {"enabled": True}} for stage in (1, 2, 3)},
    "zero0": {"zero_optimization": {"stage": 0}},
    "unchecked": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True, "check_grad_overflow": False}},
    "accumulating": {"zero_optimization": {"stage": 2}, "gradient_accumulation_steps": 2, "gradient_clipping": 1.0},
    "fp16": {"zero_optimization": {"stage": 2}, "fp16": {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}},
}
parser = argparse.ArgumentParser()
parser.add_argument("settings", nargs="+", choices=SETTINGS)
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--bad-step", type=int)
parser.add_argument("--root-of", type=float, default=0, help="0 spoils the backward pass, and -1 the forward pass")
parser.add_argument("--leave-out", action="store_true", help="do not run the bad step at all")
options = parser.parse_args()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x, scale):
        hidden = (self.first(x).square() + 1) * scale
        return self.second(hidden.sqrt())  # origin


def train(setting):
    torch.manual_seed(0)
    model = Net()
    groups = [{"params": [each for each in model.parameters() if each.ndim == ndim]} for ndim in (1, 2)]
    config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True, **SETTINGS[setting]}
    config["zero_optimization"] |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=0.01), config=config)
    dtype, losses = model.first.weight.dtype, []
    for step in range(options.steps):
        if step == options.bad_step and options.leave_out:
            continue
        torch.manual_seed(2 * step + rank)
        for _ in range(engine.gradient_accumulation_steps()):
            scale = torch.ones(4, 1, dtype=dtype)
            scale[2] = options.root_of if (step, rank) == (options.bad_step, 1) else 1
            loss = (engine(torch.randn(4, 8).to(dtype), scale) - 2).square().mean()
            engine.backward(loss)
            engine.step()
        losses += [] if step == options.bad_step else [loss.item()]
    return {"losses": losses, "skipped": engine.skipped_steps}


sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would be compiled on first use.
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It says no on a CPU that only emulates float16.
deepspeed.utils.logger.setLevel(logging.CRITICAL)
deepspeed.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
rank = torch.distributed.get_rank()
results = {each: train(each) for each in options.settings}
with open(f"results{rank}.json", "w") as file:
    json.dump(results, file)
torch.distributed.barrier()
