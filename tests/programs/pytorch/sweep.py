"""Three trials, each of which prints whether the model of the one before is still alive."""

import weakref

import torch
from torch import nn
from toy import adam, mse

earlier = None
for trial in range(3):
    model = nn.Sequential(nn.Linear(4, 1))
    print(trial and earlier() is not None)
    optimizer = adam(model)
    mse(model, 0).backward()
    optimizer.step()
    with torch.no_grad():
        mse(model, 1)
    earlier = weakref.ref(model)
    del model, optimizer
