"""A compiled model is trained past a skipped update. It prints what PyTorch still holds of the debugger afterwards."""

import sys
import types

import torch

import tb_debugger_plugin as tbdbg


def is_ours(item):
    item = item.__func__ if type(item) in (classmethod, types.MethodType) else item
    home = item.__globals__.get("__name__") if type(item) is types.FunctionType else type(item).__module__
    return str(home).startswith("tb_debugger_plugin")


def held():
    modules = [each for name, each in list(sys.modules.items()) if name.partition(".")[0] == "torch" and each]
    items = [item for each in modules for item in list(vars(each).values())]
    items += [
        item for each in items if type(each) in (type, type(torch.autograd.Function)) for item in vars(each).values()
    ]
    items += [item for each in items if type(each).__name__ == "OrderedDict" for item in each.values()]
    return [*items, *(cell.cell_contents for each in (train, torch.optim.SGD.step) for cell in each.__closure__)]


model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
debugger = tbdbg.attach(sys.argv[1], wait=False, break_on="nonfinite")
train = torch.compile(lambda x: model(x.log()).sum(), backend="eager")
for x in (1.0, -1.0, 1.0):
    optimizer.zero_grad()
    train(torch.tensor([x])).backward()
    optimizer.step()
assert model.weight.isfinite().all() and sum(map(is_ours, held())) > 20
debugger.detach()
assert not (torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack())
print([*filter(is_ours, held())])
