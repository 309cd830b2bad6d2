"""A step and a saved model inside `attach(ADDRESS)`, which must leave nothing behind. It counts its threads."""

import copy
import io
import sys
import threading

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import tb_debugger_plugin as tbdbg


def hooked():
    """Return all that the debugger may patch."""
    return (
        [dict(vars(each)) for each in (nn.Module, torch.optim.Optimizer, torch.amp.GradScaler)],
        torch.autograd.backward,
        torch.compile,
        list(_global_optimizer_pre_hooks),
        torch._C._len_torch_dispatch_stack(),
        list(sys.meta_path),
        sys.excepthook,
    )


model = nn.Sequential(nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters())
before = hooked()
with tbdbg.attach(sys.argv[1], wait=False, break_on="nonfinite"):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert hooked() != before
    torch.save(copy.deepcopy(model), saved := io.BytesIO())
assert b"tb_debugger" not in saved.getvalue()
assert hooked() == before
for thread in threading.enumerate()[1:]:
    thread.join(10)
print(threading.active_count())
