"""A small convnet with one silent bug, or with something that only looks like one: `health_convnet.py CASE`.

Each case changes the model or `job` ahead of the training loop.
"""

import sys
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

import tb_debugger_plugin as tbdbg


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU(inplace=True)
        self.conv = nn.Conv2d(1, 6, 3)  # made
        self.flatten = nn.Flatten()
        self.norm = nn.BatchNorm1d(24)
        self.hidden = nn.Linear(24, 16)
        self.drop = nn.Dropout(0.1)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        x = self.conv(x)  # conv
        x = self.flatten(job.activate(F.max_pool2d(x, 2)))
        return job.last(self.head(self.drop(self.relu(self.hidden(self.norm(x))))))


torch.manual_seed(0)
model = Net()
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
job = SimpleNamespace(
    run=model,
    activate=F.relu,
    last=lambda x: x,
    criterion=F.cross_entropy,
    zero=optimizer.zero_grad,
    each_step=lambda step: None,
    passes=1,
    steps=70,
    size=16,
)


def remove_norm():
    model.norm.requires_grad_(False)
    model.norm = nn.Identity()


def kill_conv():
    nn.init.constant_(model.conv.bias, -20)


def revive_conv():
    nn.init.zeros_(model.conv.bias)


# Bugs.


def dead_after_pooling():
    kill_conv()


def dead_behind_a_shared_module():
    kill_conv()
    job.activate = model.relu


def dead_with_one_example():
    kill_conv()
    remove_norm()
    job.size = 1


def dying_later():
    job.each_step = lambda step: step == 40 and kill_conv()


def dead_until_a_breakpoint():
    def stop_and_revive(step):
        if step == 6:
            tbdbg.breakpoint()
            revive_conv()

    kill_conv()
    job.each_step = stop_and_revive


def never_zeroed():
    job.zero = lambda: None


def never_zeroed_while_accumulating():
    never_zeroed()
    job.passes = 3


def never_zeroed_and_compiled():
    """Compute other losses if the model runs uncompiled."""
    never_zeroed()
    job.run = torch.compile(model, backend="aot_eager")
    job.last = lambda x: x + (0.5 if torch.compiler.is_compiling() else 0) * torch.arange(3)
    job.steps = 10


def softmax():
    job.last = lambda x: x.softmax(1)


def softmax_and_a_loss_module():
    job.last = nn.Softmax(1)
    job.criterion = nn.CrossEntropyLoss()


def sigmoid():
    job.last = torch.sigmoid
    job.criterion = lambda out, y: F.binary_cross_entropy_with_logits(out, F.one_hot(y, 3).float())


def eval_from_the_start():
    model.eval()


def eval_for_a_while():
    job.each_step = lambda step: model.train(not 40 <= step < 50)


def left_out():
    del optimizer.param_groups[0]["params"][0]
    job.zero = model.zero_grad


def five_spare_layers():
    model.spare = nn.ModuleList(nn.Linear(2, 2) for _ in range(5))


# Look-alikes.


def accumulation():
    job.passes = 3


def zeroed_in_place():
    job.zero = lambda: [each.grad.data.zero_() for each in model.parameters() if each.grad is not None]


def log_softmax():
    job.last = lambda x: x.log_softmax(1)


def log_of_softmax():
    job.last = lambda x: x.softmax(1).log()
    job.criterion = F.nll_loss


def frozen_batch_norm():
    model.norm.eval()


def eval_without_modes():
    remove_norm()
    model.drop.p = 0
    model.eval()


def one_example_at_a_time():
    remove_norm()
    job.size = 1
    model.hidden.bias.data -= 0.3


def revived():
    kill_conv()
    job.each_step = lambda step: step == 10 and revive_conv()


def a_head_that_starts_late():
    model.late = nn.Linear(3, 3)
    optimizer.add_param_group({"params": model.late.parameters()})
    job.last = lambda x: model.late(x) if step > 66 else x


def warm_up():
    job.each_step = lambda step: optimizer.param_groups[0].update(lr=step * 1e-10)


globals()[sys.argv[1]]()
for step in range(job.steps):
    job.each_step(step)
    job.zero()
    for _ in range(job.passes):
        x = torch.randn(job.size, 1, 6, 6)
        loss = job.criterion(job.run(x), x.flatten(1)[:, :3].argmax(1))  # loss
        loss.backward()
    optimizer.step()  # update
    print(loss.item())
