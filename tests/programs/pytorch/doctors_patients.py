"""Small jobs for `tb-debugger doctor`, which differ in how they train and how they end. Each prints its steps."""

import itertools
import threading
from contextlib import suppress

import torch
import torch.distributed as dist
from cases import run_case
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, inputs=4, outputs=4, axis=1):
        super().__init__()
        self.fc, self.head, self.axis = nn.Linear(inputs, 7), nn.Linear(7, outputs), axis

    def forward(self, x):
        return self.head(self.fc(x).softmax(self.axis))  # softmax


def stepper(model, zeroes=True):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(number, divisor=1):
        if zeroes:
            optimizer.zero_grad()
        x = torch.randn(6, 4)
        (F.mse_loss(model(x), x) / divisor).backward()  # loss
        optimizer.step()  # update
        print(number)

    return step


def train(step, steps=1000):
    for number in range(steps):
        step(number)


def healthy():
    try:
        train(stepper(Net()))
    finally:
        print("cleaned up")


def two_steps():
    train(stepper(Net()), 2)


def never_zeroed():
    train(stepper(Net(), zeroes=False), 6)


def leak_behind_zeros():
    model = Net(axis=0)
    nn.init.zeros_(model.head.weight)
    step = stepper(model)
    for number in range(1000):
        model.head.weight.requires_grad_(number > 3)
        step(number)


def leak_that_goes():
    model = Net(axis=0)
    step = stepper(model)
    for number in range(1000):
        model.axis = int(number > 3)
        step(number)


def accumulating_with_overflows():
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(1000):
        optimizer.zero_grad()
        for x in torch.randn(2, 6, 4):
            scaler.scale(8 * F.mse_loss(model(x), x)).backward()
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        print("skipped" if scaler.get_scale() < scale else "applied")


def gan():
    """Only the pass of the second optimizer has the generator, which mixes the examples."""
    generator, critic = Net(axis=0), Net(outputs=1)
    of_generator, of_critic = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
    for number in range(1000):
        of_critic.zero_grad()
        F.softplus(critic(torch.randn(6, 4))).mean().backward()
        of_critic.step()
        of_generator.zero_grad()
        F.softplus(-critic(generator(torch.randn(6, 4)))).mean().backward()
        of_generator.step()
        print(number)


def divides_by_zero():
    step = stepper(Net(), zeroes=False)
    train(lambda number: step(number, divisor=number != 5))


def raises():
    train(stepper(Net()), 4)
    raise ValueError("no such file")


def only_predicts():
    Net()(torch.ones(6, 4))


def swallows_everything():
    step = stepper(Net())
    for number in itertools.count():
        with suppress(BaseException):
            step(number)


def on_a_thread():
    threading.Thread(target=healthy).start()


def ranks():
    """Rank 0 alone evaluates, while the other waits for it. Rank 1 alone has a bug."""
    dist.init_process_group("gloo")
    model = Net(axis=1 - dist.get_rank())
    step = stepper(nn.parallel.DistributedDataParallel(model))
    torch.manual_seed(dist.get_rank())
    for number in range(1000):
        step(f"rank {dist.get_rank()} step {number}")
        if not dist.get_rank():
            with torch.no_grad():
                model.eval()(torch.ones(6, 4))
            model.train()
        dist.barrier()


if __name__ == "__main__":
    run_case(globals())
