"""Jobs whose memory goes to different things meet one fault, and print their peak memory over their healthy peak.

    python fault_memory.py JOB FAULT

The fault is `forward`, `backward`, `overflow`, `tested`, `spike` or `exception`, and comes in row 3 of the last step.
"""

import atexit
import resource
import sys

import torch
from torch import nn

BAD_INPUTS = {"forward": -1, "tested": -1, "backward": 0, "overflow": 3e38, "spike": 1e6}


def activations():
    """Return the model, the optimizer's class, the length of a row, and the number of passes in a step."""
    return (
        nn.Sequential(*[each for _ in range(12) for each in (nn.Linear(8, 8), nn.ReLU())]),
        torch.optim.Adam,
        2**15,
        1,
    )


def accumulation():
    return *activations()[:3], 3


def weights():
    return nn.Sequential(nn.Linear(8, 512), *[nn.Linear(512, 512) for _ in range(32)]), torch.optim.SGD, 1, 1


def optimizer_state():
    return weights()[0], torch.optim.Adam, 1, 1


def logits():
    return nn.Linear(8, 10_000), torch.optim.Adam, 250, 1


class Faulty(nn.Module):
    """It goes wrong on a negative input, in its gradient at 0, and in its output on a huge input."""

    def __init__(self, body):
        super().__init__()
        self.scale, self.body = nn.Parameter(torch.ones(8)), body

    def forward(self, x):
        return self.body((x * self.scale).sqrt()) * x[..., :1]


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def train(job, fault):
    """Yield ahead of the bad pass."""
    body, kind, length, passes = job()
    model, steps = Faulty(body), 40 if fault == "spike" else 3
    optimizer = kind(model.parameters(), 1e-6)
    for step in range(steps):
        for part in range(passes):
            x, labels = torch.rand(4, length, 8) + 0.1, torch.randint(8, (4, length))
            if (step, part) == (steps - 1, passes // 2):
                x[3, 0, 0] = BAD_INPUTS.get(fault, 1)
                labels[3, 0] = 1 << 20 if fault == "exception" else 0
                yield
            output = model(x)
            loss = nn.functional.cross_entropy(output.flatten(0, 1), labels.flatten())
            if fault == "tested" and loss.isnan():
                raise FloatingPointError("the loss is NaN")
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


torch.manual_seed(0)
torch.optim.Adam([nn.Parameter(torch.ones(1))]).step()  # What this imports is no part of the job.
start = peak()
for _ in train(globals()[sys.argv[1]], sys.argv[2]):
    atexit.register(lambda healthy: print(round((peak() - start) / healthy, 2), flush=True), peak() - start)
