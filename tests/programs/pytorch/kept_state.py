"""Models that keep state outside their weights and buffers."""

import itertools
import json
import logging
import queue
import sys
import types

import numpy as np
import torch
from cases import run_case
from torch import nn
from torch.utils.data import DataLoader
from toy import adam, mlp, train, x


class Mixer(nn.Linear):
    """Its fault, in row 3 of step 4, lies along no axis of the origin's output, so only trials can find the row."""

    def __init__(self, draws):
        super().__init__(4, 1)
        self.draws = draws
        self.extra = iter(DataLoader(range(99)))
        self.jobs, self.log, self.ticks = queue.Queue(), logging.getLogger(), itertools.count()
        self.stats = types.SimpleNamespace(calls=np.zeros(1))
        self.mean = torch.zeros(())
        self.weight.register_hook(lambda _: self.stats.calls.fill(self.stats.calls[0] + 100))
        sys.passes = 0  # No replay restores this.

    def forward(self, z):
        sys.passes += 1
        self.stats.calls += 1
        next(self.ticks)
        if self.draws:
            next(self.extra)
        scale = (z.min() + 50).sqrt()  # origin
        self.mean = 0.9 * self.mean + 0.1 * scale
        return super().forward(z) * scale / self.mean

    def show(self):
        print(json.dumps([next(self.extra).item(), next(self.ticks), self.stats.calls[0], sys.passes]))


def bad_batch(*draws):
    x[4, 3, 0] = -100
    for each in draws:
        optimizer = adam(model := Mixer(each))
        for batch in x:
            optimizer.zero_grad()
            model(batch).mean().backward()
            optimizer.step()
        model.show()


def batches_that_the_program_skips():
    """It leaves out the backward pass of one, and throws away the gradients of another."""
    x[4, 3, 0] = x[6, 3, 0] = -100
    optimizer = adam(model := Mixer(draws=True))
    for step, batch in enumerate(x):
        mean, loss = model.mean, model(batch).mean()
        if step > 4 or loss.isfinite():
            loss.backward()
        if step in (4, 6):
            model.mean = mean
        else:
            optimizer.step()
        optimizer.zero_grad()
    model.show()


class FusedLoss(torch.autograd.Function):
    """A loss that leaves its gradients in the logits and scales them there, as Liger's kernels do."""

    @staticmethod
    def forward(ctx, logits, divisors):
        loss = (logits.square().mean(1) / divisors).mean()
        logits.detach().numpy()[:] *= 2 / logits.numel()
        ctx.save_for_backward(logits.detach())
        return loss

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].data.mul_(gradient), None


def loss_that_overwrites_the_logits(place):
    class WithLoss(nn.Linear):
        def forward(self, z, divisors):
            logits = super().forward(z)
            return logits, FusedLoss.apply(logits.view(-1, 3), divisors)

    class InNumPy(nn.Module):
        def forward(self, logits, divisors):
            loss = (logits.mean(1) / divisors).mean()
            logits.detach().numpy().fill(7)
            return loss

    def compute(step):
        if place == "model":
            kept["logits"], loss = model(x[step], divisors[step])
            return loss / 4
        kept["logits"] = model(x[step])
        return (InNumPy() if place == "module" else FusedLoss.apply)(kept["logits"], divisors[step])

    kept, divisors = {}, torch.ones(10, 8)
    divisors[4, 3] = 0
    train(model := WithLoss(4, 3) if place == "model" else nn.Linear(4, 3), compute)


def step_in_a_graph():
    """Replay the newest kind of graph that this PyTorch has, with no device behind it."""
    kind = getattr(torch.accelerator, "Graph", torch.cuda.CUDAGraph)
    try:
        kind.replay(None)
    except Exception:
        train(mlp())


if __name__ == "__main__":
    run_case(globals())
