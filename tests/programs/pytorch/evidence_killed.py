"""A job that prints `findings.json` as it starts, has a finding and a gap, and is killed."""

import os
from pathlib import Path

import torch

from tb_debugger_plugin.launch.attachment import Attachment

model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Softmax(1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
print(Path("findings.json").read_text())
for _ in range(8):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(torch.ones(3, 2)), torch.tensor([0, 1, 1])).backward()
    optimizer.step()
Attachment.current.session.report_gap("any", "A gap.")
os.kill(os.getpid(), 9)
