"""A job on handwritten digits that fails while nobody watches. The argument is `epoch`, `wait` or `wrong_shape`.

It reads the `digits.npz` that `support/overnight_jobs.py` writes. Tests copy this file, so it imports no sibling.
"""

import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

digits = np.load("digits.npz")
images = torch.from_numpy(digits["images"] / 16).float()[:, None]
images[1203, 0, 0, 7] = -1 / 16  # A loader might write this for a missing value.
data = TensorDataset(images, torch.from_numpy(digits["labels"]))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU())
        self.fc = nn.Linear(8 * 8 * 8, 10)

    def forward(self, images):
        brightened = images.sqrt()
        features = self.encoder(brightened)
        return self.fc(features.flatten(1))


torch.manual_seed(0)
model = Network()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train(loader):
    for batch, labels in loader:
        loss = nn.functional.cross_entropy(model(batch), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if sys.argv[1] == "wrong_shape":
    # The fourth batch has larger images than the last layer was made for.
    batches = [(images[:32], data.tensors[1][:32])] * 3
    train([*batches, (torch.rand(5, 1, 10, 10), data.tensors[1][:5])])
else:
    train(DataLoader(data, batch_size=32, shuffle=True))
if sys.argv[1] == "wait":
    print("the epoch is over")
    input()
