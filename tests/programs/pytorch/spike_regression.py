"""A regression with a trouble from `spike_data.py`: `spike_regression.py WAY TROUBLE`.

It prints each step's loss, and then its state.
"""

import sys

import numpy as np
import torch
from spike_data import data, rate_at
from torch import nn

import tb_debugger_plugin as tbdbg


def train(x, y, trouble, wrap=lambda model: model, is_scaled=False, passes=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.BatchNorm1d(16), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y)), 16 // passes)
    scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
    run = wrap(model)
    for place, (inputs, targets) in enumerate(loader):
        if trouble == "steep":
            loss = ((run(inputs) - targets[:, :1]) ** 2 + (model(inputs) * targets[:, 1:]).sin()).mean() / passes
        else:
            loss = nn.functional.mse_loss(run(inputs), targets) / passes  # call
        scaler.scale(loss).backward()
        if (place + 1) % passes == 0:
            optimizer.param_groups[0]["lr"] = rate_at(place // passes, trouble)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            print(loss.item())
    print([each.tolist() for name, each in model.state_dict().items() if "tracked" not in name])
    return model


def plain(trouble):
    train(*data(trouble), trouble)


def scaled(trouble):
    train(*data(trouble), trouble, is_scaled=True)


def compiled(trouble):
    train(*data(trouble), trouble, lambda model: torch.compile(model, backend="aot_eager"))


def two_passes(trouble):
    train(*data(trouble), trouble, passes=2)


def in_a_checked_block(trouble):
    try:
        with tbdbg.check("spike", spike_sensitivity=2):
            plain(trouble)
    except tbdbg.Fault as fault:
        print(fault.report["kind"], fault.report["examples"][0]["index"])


def with_a_bad_label_on_rank_1(trouble):
    """Train on half of the data, twice over, and print the weights without the buffers. Run it with `torchrun`."""
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    x, y = (np.tile(each[rank::2], (2, 1)) for each in data(trouble))
    y[1605] += 999 * rank
    model = train(x, y, trouble, nn.parallel.DistributedDataParallel)
    print([each.tolist() for each in model.parameters()])


def with_a_new_source_on_each_rank_in_turn(trouble):
    """From step 90 on, every fifth batch of one rank has labels that are 20 higher. At step 118 they are 9,999."""
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    x, y = (np.tile(each[rank::2], (2, 1)) for each in data(trouble))
    for step in range(90 + 5 * rank, 120, 10):
        y[16 * step :][:16] += 20
    y[16 * 118 :][:16] += 9999 * rank
    model = train(x, y, trouble, nn.parallel.DistributedDataParallel)
    print([each.tolist() for each in model.parameters()])


def with_nans_at_steps_16_and_110(trouble):
    x, y = data(trouble)
    y[16 * 16] = y[16 * 110] = np.nan
    train(x, y, trouble)


def the_same_out_of_memory(trouble):
    """Leave the debugger no room to trace an op that gives a NaN, to run a trial or to walk a graph for Health."""
    from tb_debugger_plugin.adapters.pytorch import health
    from tb_debugger_plugin.adapters.pytorch.examples.trials import TorchPass
    from tb_debugger_plugin.adapters.pytorch.origins.tracer import Tracer

    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def trace(tracer, kind, args, kwargs, result, before, original=Tracer._trace):
        is_nan = isinstance(result, torch.Tensor) and result.isnan().any()
        (fail if is_nan else original)(tracer, kind, args, kwargs, result, before)

    Tracer._trace, TorchPass.run, health._nodes_behind = trace, fail, fail
    with_nans_at_steps_16_and_110(trouble)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
