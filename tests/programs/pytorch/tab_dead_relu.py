"""Endless training of a network whose ReLUs are all dead."""

import time

import torch


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.nn.Linear(4, 16)
        self.relu = torch.nn.ReLU()
        self.head = torch.nn.Linear(16, 1)
        torch.nn.init.constant_(self.hidden.bias, -100)

    def forward(self, inputs):
        features = self.hidden(inputs)
        features = self.relu(features)
        return self.head(features)


model = Network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
while True:
    optimizer.zero_grad()
    (model(torch.rand(32, 4)) - torch.rand(32, 1)).square().mean().backward()
    optimizer.step()
    time.sleep(0.005)  # The browser needs the CPU.
