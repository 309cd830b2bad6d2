"""Time and memory with ten times the work: in the engine, and in a PyTorch program under `check`."""

import contextlib
import functools
import gc
import statistics
import time
import tracemalloc
import types

import numpy as np
import torch
from torch import nn

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.engine import intake, views
from tb_debugger_plugin.engine.debugger import Debugger
from tb_debugger_plugin.engine.link import Capabilities
from tb_debugger_plugin.engine.store import Sample
from tb_debugger_plugin.schema.catalog import Line, TensorInfo
from tb_debugger_plugin.schema.messages import Launch, Reported
from tb_debugger_plugin.schema.moment import Moment
from tb_debugger_plugin.schema.value_report import Report
from tb_debugger_plugin.tensors.packing import pack
from tb_debugger_plugin.tensors.summary import summarize


def session(tensors=200, steps=5, size=1000):
    """Lists the tensors, records each at every step, and reads what the tab reads."""
    debugger, value = Debugger(4 << 30), np.random.default_rng(0).random(size, "float32")
    link = types.SimpleNamespace(client="native", capabilities=Capabilities(has_layers=True))
    program = debugger.connect(Launch("growth"), link)
    program.sources.add_file("model.py", ["pass"] * tensors)
    for number in range(tensors):
        program.declare(TensorInfo(f"block/t{number}", "activation", stack=(Line("model.py", number + 1),)))
    for step in range(steps):
        for name in program.catalog.tensors:
            report = Report(name, Moment(step), "float32", value.shape, summarize(value), pack(value))
            intake.receive(debugger, program, Reported(report))
    return views.tensors(program), views.readings(debugger, program), views.source(program, "model.py")


def peak_memory(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def time_ratio(work, base):
    """The two take turns, so that the machine's drift cancels."""
    return statistics.median(seconds_of(work) / seconds_of(base) for _ in range(21))


def seconds_of(work):
    gc.collect()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def adding_to(history):
    """The budget is large enough that neither history has to drop anything."""
    store, value = Debugger(8 << 30).store, np.zeros(4, "float32")

    def add(count=1000):
        for step in range(count):
            store.add(Sample("1", "tensor", Moment(step), "float32", value.shape, None, value))

    add(history)
    return add


class Residual(nn.Module):
    """No layer gives the sum, so each layer's input is computed from all earlier layers."""

    def __init__(self, modules):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(modules))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh() / len(self.layers)
        return x


def first_checked_step(modules):
    model = Residual(modules)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with tbdbg.check():
        started = time.process_time()
        model(torch.rand(4, 8)).square().mean().backward()
        optimizer.step()
        return time.process_time() - started


def fault_to_report(calls):
    """The loop calls the cell itself, and the last call's input has a NaN."""
    cell, inputs, state = nn.GRUCell(8, 8), torch.rand(calls, 4, 8), torch.zeros(4, 8)
    optimizer = torch.optim.SGD(cell.parameters(), 1e-3)
    inputs[-1, 2, 0] = torch.nan
    with contextlib.suppress(tbdbg.Fault), tbdbg.check():
        for each in inputs:
            state = cell(each, state)
        state.square().mean().backward()
        started = time.process_time()
        optimizer.step()
    return time.process_time() - started


def print_growth(seconds_at, size, what):
    seconds_at(2)  # The first use imports much.
    small, large = statistics.median(seconds_at(size // 10) for _ in range(3)), seconds_at(size)
    print(f"{what}, {size:,} over {size // 10:,}: time {large / small:.1f}  ({large:.2f} s over {small:.2f} s)")


if __name__ == "__main__":
    for sizes in ({"tensors": 2000}, {"steps": 50}, {"size": 10_000}):
        larger = functools.partial(session, **sizes)
        seconds, memory = time_ratio(larger, session), peak_memory(larger) / peak_memory(session)
        print(f"ten times the {next(iter(sizes))}: time {seconds:.1f}  memory {memory:.1f}")
    print(f"adding to a history of 500,000 over one of 1,000: {time_ratio(adding_to(500_000), adding_to(1000)):.2f}")
    torch.set_num_threads(1)
    gc.freeze()  # Each `check` looks through all objects for optimizers.
    print_growth(first_checked_step, 5000, "the first checked step of a residual model, by modules")
    print_growth(fault_to_report, 500, "from a fault to its report, by calls of a cell")
