"""A loader whose workers meet a breakpoint: `loader_workers.py ADDRESS fork|spawn`."""

import sys

import torch
from torch import nn

import tb_debugger_plugin as tbdbg

address, method = sys.argv[1:]
tbdbg.attach(address, break_on="nonfinite")  # A spawned worker runs this line too.


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        tbdbg.breakpoint()
        return nn.Identity()(torch.ones(2))


if __name__ == "__main__":
    model = nn.Linear(2, 1)
    for _ in range(2 if method == "fork" else 1):
        for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=method):
            model(batch).sum().backward()
