"""A training loop with one fault, or with something that only looks like one: `health_loops.py CASE`.

Each case changes the model or `job` ahead of the loop.
"""

import copy
import sys
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 32)  # first
        self.extra = ()
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        x = job.activate(self.first(x))
        for each in self.extra:
            x = x * each if isinstance(each, nn.Parameter) else each(x)
        return self.head(x)


def loss():
    x = torch.randn(16, 16, dtype=model.first.weight.dtype)
    return job.criterion(model(x), x[:, :4].argmax(1))  # loss


def update():
    job.optimizer.zero_grad()
    loss().backward()
    job.optimizer.step()  # update


def schedule(kind, *arguments, **options):
    def scheduled():
        update()
        scheduler.step()  # scheduler

    scheduler = kind(job.optimizer, *arguments, **options)
    job.step = scheduled


def in_bfloat16(rate, kind=torch.optim.AdamW):
    job.optimizer = kind(model.bfloat16().parameters(), rate)


class Careful(torch.optim.Optimizer):
    """Descent by the gradient's sign, whose steps `add` to a weight in a way that loses nothing in the long run."""

    def __init__(self, weights, rate):
        super().__init__(weights, {"lr": rate})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            job.add(weight, -self.defaults["lr"] * weight.grad.sign().float(), self.state[weight])


# Faults.


def plain_list():
    model.extra = [nn.Sequential(nn.Linear(32, 32)) for _ in range(2)]  # list


def weight_in_a_plain_list():
    model.extra = [nn.Parameter(torch.ones(32))]


def layer_made_in_forward():
    def forward(x):
        return nn.Linear(32, 32)(x)  # remade

    job.activate = forward


def replaced_head():
    model.head = nn.Linear(32, 4)  # new head


def head_replaced_later():
    def step():
        if job.at == 3:
            replaced_head()
        update()

    job.step = step


def left_out_with_a_faint_gradient():
    job.optimizer = torch.optim.Adam(model.head.parameters())
    job.criterion = lambda out, y: 1e-9 * F.cross_entropy(out, y)


def optimizer_that_never_steps():
    job.optimizer, job.other = (torch.optim.Adam(each.parameters()) for each in (model.head, model.first))


def rounded_activation():
    job.activate = torch.round


def detached():
    job.activate = torch.detach


def warm_up_that_is_never_stepped():
    job.scheduler = lr_scheduler.LambdaLR(job.optimizer, lambda step: step / 10)


def all_labels_ignored():
    job.criterion = lambda out, y: F.cross_entropy(out, torch.full_like(y, -100), reduction="sum")  # ignored


def zeroed_at_each_micro_batch():
    def step():
        for _ in range(3):
            model.zero_grad(set_to_none=False)  # zero
            loss().backward()
        job.optimizer.step()

    job.step = step


def zeroed_ahead_of_the_update():
    def step():
        loss().backward()
        job.optimizer.zero_grad()  # zero
        job.optimizer.step()

    job.step = step


def decayed_at_each_batch():
    schedule(lr_scheduler.StepLR, 2, 0.1)


def milestones_at_each_batch():
    schedule(lr_scheduler.MultiStepLR, [1, 2, 3])


def bfloat16_at_a_low_rate():
    in_bfloat16(1e-5)


# Look-alikes.


def annealed_to_the_end():
    schedule(lr_scheduler.OneCycleLR, 1e-2, total_steps=21)


def plateaus():
    scheduler = lr_scheduler.ReduceLROnPlateau(job.optimizer, patience=0)
    job.step = lambda: (update(), scheduler.step(1))


def switched_off():
    schedule(lr_scheduler.LambdaLR, lambda step: step < 4)


def one_group_at_rate_0():
    job.optimizer = torch.optim.Adam(
        [{"params": model.first.parameters(), "lr": 0}, {"params": model.head.parameters()}]
    )
    model.bfloat16()


def policy_gradient():
    job.criterion = lambda out, y: (out - out.detach()).mean()


def hinge_that_is_met():
    x, y = torch.randn(4, 16), torch.arange(4)
    job.criterion = lambda *_: F.multi_margin_loss(model(x), y)
    job.optimizer = torch.optim.SGD(model.parameters(), 0.5)


def target_network():
    target = copy.deepcopy(model)
    job.criterion = lambda out, y: F.mse_loss(out, target(torch.randn(16, 16)).detach())


def adversaries():
    def step():
        job.optimizer.zero_grad()
        critic(model(torch.randn(16, 16)).detach()).mean().backward()
        job.optimizer.step()
        if job.at % 5 == 4:
            own.zero_grad()
            (-critic(model(torch.randn(16, 16)))).mean().backward()
            own.step()

    critic, own = nn.Linear(4, 1), job.optimizer
    job.optimizer, job.step = torch.optim.Adam(critic.parameters()), step


def skipped_batches():
    def step():
        if job.at != 2:
            loss().backward()
        update()

    job.step = step


def gradient_of_an_activation():
    def step():
        hidden = model.first(torch.randn(16, 16))
        hidden.register_hook([].append)
        model.head(hidden).sum().backward()
        update()

    job.step = step


def sharpness_aware():
    def step():
        job.optimizer.zero_grad()
        loss().backward()
        shifts = [0.01 * each.grad for each in model.parameters()]
        [each.data.add_(shift) for each, shift in zip(model.parameters(), shifts, strict=True)]
        job.optimizer.zero_grad()
        loss().backward()
        [each.data.sub_(shift) for each, shift in zip(model.parameters(), shifts, strict=True)]
        job.optimizer.step()

    job.step = step


def bfloat16_annealed_from_a_high_rate():
    in_bfloat16(3e-3)
    schedule(lr_scheduler.CosineAnnealingLR, 20)


def bfloat16_warming_up():
    in_bfloat16(1e-3)
    schedule(lr_scheduler.LambdaLR, lambda step: step / 500)


def kahan_summation():
    def add(weight, change, state):
        wanted = weight + change + state.get("rest", 0)
        state["rest"] = wanted - weight.copy_(wanted)

    job.add = add
    in_bfloat16(1e-5, Careful)


def stochastic_rounding():
    def add(weight, change, _):
        bits = (weight + change).view(torch.int32) + torch.randint(1 << 16, weight.shape, dtype=torch.int32)
        weight.copy_((bits & -(1 << 16)).view(torch.float32))

    job.add = add
    in_bfloat16(1e-5, Careful)


def master_weights():
    def step():
        model.zero_grad()
        loss().backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.float()
        job.optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)

    masters = [each.detach().float().requires_grad_() for each in model.bfloat16().parameters()]
    job.optimizer, job.step = torch.optim.Adam(masters, 1e-7), step


torch.manual_seed(0)
model = Net()
job = SimpleNamespace(activate=F.relu, criterion=F.cross_entropy, step=update)
job.optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
globals()[sys.argv[1]]()
for job.at in range(20):
    job.step()
