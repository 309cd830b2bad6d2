"""A classifier that divides each image by its brightest pixel, and a data set in which image 53 is blank."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

# What a case notes for its test. It outlasts a fault, which a return value would not.
noted = {}


def digits(has_blank=True):
    """Return the images and their labels, and seed all that follows."""
    torch.manual_seed(0)
    images = torch.rand(96, 1, 8, 8)
    labels = torch.randint(10, (96,))
    images[53] = 0 if has_blank else 1
    return images, labels


def dataset(has_blank=True):
    return TensorDataset(*digits(has_blank))


def shuffled(data, **options):
    return DataLoader(data, 16, shuffle=True, **options)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3)
        self.norm = nn.BatchNorm2d(2)
        self.drop = nn.Dropout()
        self.fc = nn.Linear(72, 10)

    def scale(self, x):
        return x / x.amax((1, 2, 3), keepdim=True)

    def forward(self, x):
        return self.fc(self.drop(self.norm(self.conv(self.scale(x)))).flatten(1))


class BadGradientNet(Net):
    """Its loss stays finite, and the gradient of the square root at the blank image does not."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def scale(self, x):
        return (x * self.gain).square().sum(1, keepdim=True).sqrt()


def adam(model):
    return torch.optim.Adam(model.parameters())


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def train(batches, model=None, compute=cross_entropy, passes=1, make_optimizer=adam):
    model = Net() if model is None else model
    optimizer = make_optimizer(model)
    for number, batch in enumerate(batches):
        (compute(model, *batch) / passes).backward()
        if number % passes == passes - 1:
            optimizer.step()
            optimizer.zero_grad()
