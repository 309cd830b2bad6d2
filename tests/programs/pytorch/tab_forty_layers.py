"""Endless calls of a model with more layers than fit on the screen."""

import time

import torch

model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(40)])
while True:
    model(torch.rand(4, 8))
    time.sleep(0.02)  # The browser needs the CPU.
