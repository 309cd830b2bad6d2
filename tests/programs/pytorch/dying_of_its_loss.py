"""A script that attaches to an address, and ends by `raise` or `exit` when it finds its loss infinite."""

import sys

import torch

import tb_debugger_plugin as tbdbg

address, ending = sys.argv[1:]
tbdbg.attach(address, wait=False, break_on="nonfinite", trace_ops=False)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
if (model(torch.ones(1)) * 0).log().sum().isinf():
    if ending == "exit":
        sys.exit(2)
    raise ValueError("the loss is NaN")
