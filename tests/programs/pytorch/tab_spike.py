"""A classifier whose loss spikes at step 200, on one unscaled image. With `nan`, a bias is NaN from the start."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
labels = torch.randint(4, (32 * 300,))
images = torch.rand(4, 1, 8, 8)[labels] + 0.4 * torch.randn(len(labels), 1, 8, 8)
images[32 * 200 + 7] = 2550 * images[labels != labels[32 * 200 + 7]][0]
model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 4))
if "nan" in sys.argv:
    model[0].bias.data[0] = float("nan")
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), 32):
    loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
