"""A loop under a library of bucketing.py, with a bad batch in step 3 and a bad validation batch in step 1."""

import sys

import bucketing
import torch
from torch import nn

library = sys.argv[1]
torch.manual_seed(0)
model = nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
if library in ("engine", "engine_on_node"):
    optimizer = bucketing.Engine(optimizer, is_on_node=library == "engine_on_node")
elif library == "monitor":
    bucketing.Monitor(model)
for step in range(6):
    x = torch.rand(4, 2)
    loss = (model(x) - 3).square().mean()
    loss = loss + torch.tensor(step != 3).float().log()  # origin
    bucketing.backward_as_a_pipeline_does(loss) if library == "pipeline" else loss.backward()
    optimizer.step()
    model.zero_grad()
    with torch.no_grad():
        model(x).sub(100 if step == 1 else -100).log().mean().item()
print(model.weight.tolist())
