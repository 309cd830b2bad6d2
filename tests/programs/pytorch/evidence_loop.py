"""A loop that does what its arguments say, in turn.

An argument is one of the words at the bottom of this file, or has a letter for each step: "." is healthy, "s" has a NaN
from sqrt, and "l" one from log.
"""

import contextlib
import sys

import torch

import tb_debugger_plugin as tbdbg

torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)


def train(steps):
    for letter in steps:
        optimizer.zero_grad()
        x = torch.full((3, 2), 1.0 if letter == "." else -1.0)
        model(x.log() if letter == "l" else x.sqrt()).sum().backward()
        optimizer.step()


for argument in sys.argv[1:]:
    match argument.split("="):
        case ["announce"]:
            print("ran")
        case ["wait"]:
            print("saved")
            input()
        case ["blocks"]:
            for count in range(6):
                with contextlib.suppress(tbdbg.Fault), tbdbg.check(save="stops"):
                    train("." * count + "s")
        case ["exit", status]:
            sys.exit(int(status))
        case ["raise"]:
            raise ZeroDivisionError
        case _:
            train(argument)
