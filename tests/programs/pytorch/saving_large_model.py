"""A model of 256 MiB that fails at step 1. It prints its peak memory before and after that update."""

import ctypes
import resource

import torch

M_MMAP_THRESHOLD = -3

# By default, glibc keeps freed blocks, which adds anything up to the size of the weights to the peak.
ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, bias=False) for _ in range(16)])
optimizer = torch.optim.SGD(model.parameters(), 0.0)
try:
    for step in range(2):
        optimizer.zero_grad(set_to_none=False)
        (model(torch.ones(1, 2048)).sum() / (step < 1)).backward()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        optimizer.step()
finally:
    print(before)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
