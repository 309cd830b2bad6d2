"""The classifier of `support/compared_jobs.py`, in PyTorch. Tests copy this file, so it imports no sibling."""

import argparse

import numpy as np
import torch
from torch import nn

SHIFTS = {
    "plain": lambda x: x * 3 + x * 0.7,
    "reordered": lambda x: x * 3.7,
    "cancelling": lambda x: (x + 300) * 1.1 - 330,
    "nan": lambda x: x * 3.7 + (x - 1).log() * 0,
}

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--eps", type=float, default=1e-5)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--weight-decay", type=float, default=0.0)
parser.add_argument("--shift", choices=SHIFTS, default="plain")
parser.add_argument("--gelu", action="store_true")
parser.add_argument("--bfloat16", action="store_true")
parser.add_argument("--detach", action="store_true", help="cut the gradient after the activation")
parser.add_argument("--other-mask", action="store_true", help="draw another dropout mask")
parser.add_argument("--reshuffle", action="store_true", help="shuffle the data at step 2")
parser.add_argument("--lose-state", action="store_true", help="start the optimizer afresh at step 2")
parser.add_argument("--rate", type=float, default=1e-2)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--note", help="ignored, but recorded as part of the command line")

rng = np.random.default_rng(0)
x, y = rng.normal(size=(64, 12)).astype("float32"), rng.integers(4, size=64).astype("int32")
order = np.arange(64)


class Shift(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, x):
        return self.formula(x)


class Model(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.cuts_gradient = options.detach
        self.hidden = nn.Linear(12, options.width)
        self.norm = nn.LayerNorm(options.width, eps=options.eps)
        self.act = nn.GELU() if options.gelu else nn.ReLU()
        self.drop = nn.Dropout(options.dropout)
        self.shift = Shift(SHIFTS[options.shift])
        self.head = nn.Linear(options.width, 4)

    def forward(self, x):
        x = self.hidden(x)
        x = self.norm(x)  # norm
        x = self.act(x)  # act, cut
        x = self.drop(x.detach() if self.cuts_gradient else x)
        x = self.shift(x)  # shift
        return self.head(x)


def make_optimizer(model, options):
    return torch.optim.AdamW(model.parameters(), options.rate, weight_decay=options.weight_decay)


if __name__ == "__main__":
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    model = Model(options)
    if options.other_mask:
        torch.rand(1)
    optimizer = make_optimizer(model, options)
    for step in range(8):
        if step == 2 and options.reshuffle:
            order = rng.permutation(64)
        if step == 2 and options.lose_state:
            optimizer = make_optimizer(model, options)
        rows = order[8 * step : 8 * step + 8]
        with torch.autocast("cpu", torch.bfloat16, enabled=options.bfloat16):
            logits = model(torch.tensor(x[rows]))  # model
        loss = nn.functional.cross_entropy(logits, torch.tensor(y[rows]).long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # update
        print("step", step, loss.item().hex())
