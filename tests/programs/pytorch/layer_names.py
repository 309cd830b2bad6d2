"""Models that are sliced, rebuilt or added to while they train. The argument is a function's name."""

import sys

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, x):
        return self.features[2:](self.features[:2](x))


model = Net()


def train(call):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(3):
        call(torch.full((1, 2), float(step))).sum().backward()
        optimizer.step()


def slices_inside_the_model():
    train(model)


def slices_outside_the_model():
    train(lambda x: model.features[2:](model.features[:2](x)))


def rebuilt_after_interrupt():
    global model

    def interrupt(*_):
        raise KeyboardInterrupt

    train(model)
    model.features[2].register_forward_pre_hook(interrupt)
    try:
        train(model)
    except KeyboardInterrupt:
        sys.last_traceback = sys.exc_info()[2]  # This is how a notebook keeps the old model alive.
    model = Net(5)
    train(model)


def second_model():
    train(model)
    head = nn.Linear(1, 1)
    train(lambda x: head(model(x)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
