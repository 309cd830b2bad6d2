"""Time and memory in the engine with ten times the tensors, the steps or the tensor size."""

import time
import tracemalloc

import numpy as np

from tb_debugger_plugin.engine.debugger import Debugger
from tb_debugger_plugin.engine.store import Sample
from tb_debugger_plugin.model.catalog import Line, TensorInfo
from tb_debugger_plugin.tensors.summary import summarize
from tb_debugger_plugin.web import views


def session(tensors=200, steps=5, size=1000):
    """Lists the tensors, records each at every step, and reads what the tab reads."""
    debugger, value = Debugger(4 << 30), np.random.default_rng(0).random(size, "float32")
    program = debugger.connect("growth", "native", None)
    program.sources.add_file("model.py", ["pass"] * tensors)
    for number in range(tensors):
        program.declare(TensorInfo(f"block/t{number}", "activation", stack=(Line("model.py", number + 1),)))
    for step in range(steps):
        for name in program.catalog.tensors:
            debugger.record(
                program, Sample(program.id, name, step, "float32", value.shape, summarize(value), value.copy())
            )
    return views.tensors(program), views.readings(debugger, program), views.source(program, "model.py")


def cost(**sizes):
    tracemalloc.start()
    session(**sizes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array([min(seconds_of(lambda: session(**sizes)) for _ in range(5)), peak])


def seconds_of(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def cost_of_adding(history):
    store, value = Debugger(1 << 30).store, np.zeros(4, "float32")

    def add(count):
        for step in range(count):
            store.add(Sample("1", "tensor", step, "float32", value.shape, None, value))

    add(history)
    return min(seconds_of(lambda: add(1000)) for _ in range(5))


if __name__ == "__main__":
    base = cost()
    for sizes in ({"tensors": 2000}, {"steps": 50}, {"size": 10_000}):
        seconds, memory = cost(**sizes) / base
        print(f"ten times the {next(iter(sizes))}: time {seconds:.1f}  memory {memory:.1f}")
    print(f"adding to a history of 500,000 over one of 1,000: {cost_of_adding(500_000) / cost_of_adding(1000):.2f}")
