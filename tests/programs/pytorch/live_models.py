"""Models that train without end at a rate of 0. The arguments are a function's name and its own."""

import itertools
import sys
import time

import torch
from torch import nn


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    while True:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        time.sleep(0.01)


def sequence_first(length):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(50, 4)
            self.position = nn.Embedding(9, 4)
            layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
            self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
            self.lstm = nn.LSTM(4, 6, 2, batch_first=True)
            self.head = nn.Linear(6, 3)

        def forward(self, tokens):
            encoded = self.encoder(self.embed(tokens) * 2 + self.position(torch.arange(len(tokens)))[:, None])
            return self.head(self.lstm(encoded.transpose(0, 1))[0][:, -1])

    train(Net(), torch.randint(50, (int(length), 4)))


def feature_maps():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(5, 5, 1)

        def forward(self, x):
            y = self.conv(x)
            y += x
            return y

    block = nn.Sequential(nn.Conv2d(5, 5, 1), nn.ReLU(inplace=True))
    train(nn.Sequential(block, Residual()), torch.randn(3, 5, 5, 7))


def uneven_passes():
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    while True:
        for length in (5, 7):
            model(torch.ones(4, 2, length)).sum().backward()
        optimizer.step()


def gan():
    critic, maker = nn.Sequential(nn.Linear(3, 1)), nn.Sequential(nn.Linear(2, 3))
    of_critic, of_maker = (torch.optim.SGD(each.parameters(), lr=0) for each in (critic, maker))
    nn.init.ones_(critic[0].weight)
    for step in itertools.count():
        critic(torch.ones(4, 3)).sum().backward()
        fake = maker(torch.ones(4, 2))
        critic(fake.detach()).sum().backward()
        of_critic.step()
        if step % 3 == 0:
            (critic(fake).sum() * step).backward()
            of_maker.step()
        time.sleep(0.002)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
