"""Jobs on handwritten digits that fail while nobody watches."""

import numpy as np
from sklearn.datasets import load_digits

GUILTY = 1203

# One image has a pixel of -1, as a loader might write for a missing value.
DIGITS = f"""
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

digits = np.load("digits.npz")
images = torch.from_numpy(digits["images"] / 16).float()[:, None]
images[{GUILTY}, 0, 0, 7] = -1 / 16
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
"""
ONE_EPOCH = "train(DataLoader(data, batch_size=32, shuffle=True))"
WAIT = 'print("the epoch is over")\ninput()'
# The fourth batch has larger images than the last layer was made for.
WRONG_SHAPE = """
batches = [(images[:32], data.tensors[1][:32])] * 3
train([*batches, (torch.rand(5, 1, 10, 10), data.tensors[1][:5])])
"""


def write_digits(folder):
    """Gives the images, from 0 to 16, and their labels. The job is spared the import of scikit-learn."""
    digits = load_digits()
    np.savez(folder / "digits.npz", images=digits.images, labels=digits.target)
    return digits.images, digits.target
