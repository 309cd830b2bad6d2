"""A small convolutional network on handwritten digits, in PyTorch, with a planted bug.

The hand-written cross-entropy takes the log of a softmax. Once the network is sure of itself a
probability rounds to 0, and the loss is no longer a number.

    tb-debugger run demos/torch_digits.py
"""

import torch
from digits import batches, parse_arguments
from torch import nn

arguments = parse_arguments(__doc__)
torch.manual_seed(0)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(8, 16, 3, padding=1),
            nn.ReLU(),
        )
        self.fc = nn.Linear(16 * 8 * 8, 10)

    def forward(self, images):
        features = self.encoder(images)
        return self.fc(features.flatten(1))


def cross_entropy(logits, labels):
    probabilities = logits.softmax(-1)
    log_probabilities = probabilities.log()
    return -(nn.functional.one_hot(labels, 10) * log_probabilities).sum(-1).mean()


model = Network()
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
loss_function = nn.functional.cross_entropy if arguments.fixed else cross_entropy

for step, (images, labels) in enumerate(batches(arguments.steps)):
    loss = loss_function(model(torch.from_numpy(images)[:, None]), torch.from_numpy(labels))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
