"""A rank of DDP, with a variable that differs between ranks. Run it under torchrun."""

import torch

torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    loss = model(torch.ones(1, 2)).sum()
    own = torch.distributed.get_rank() + 10
    loss.backward()
    optimizer.step()
