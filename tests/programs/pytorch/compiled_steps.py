"""The ways to use torch.compile, with a backend that counts its graphs and their runs."""

import sys

import torch
from cases import run_case
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn import functional as F
from toy import adam, failing_model, mlp, mse, train, x, y

import tb_debugger_plugin as tbdbg

graphs = []
runs = []


def counting_compiler(graph, inputs):
    def run(*args):
        runs.append(1)
        return graph(*args)

    graphs.append(len(graph.graph.nodes))
    return make_boxed_func(run)


def compiled(target, **options):
    return torch.compile(target, backend=aot_autograd(fw_compiler=counting_compiler), **options)


def print_counts():
    print(graphs, len(runs), sum(counters["graph_break"].values()))


def compile_the_model(model):
    train(compiled(model, fullgraph=True))


def compile_the_model_in_place(model):
    class Own(nn.Sequential):
        def forward(self, rows):
            return super().forward(rows)

    model = Own(*model)
    model.compile(backend=aot_autograd(fw_compiler=counting_compiler))
    train(model)


def compile_a_part(model):
    model[0] = compiled(model[0])
    train(model)


def compile_a_function(model, then=lambda: None):
    loss_of = compiled(lambda rows, targets: F.mse_loss(model(rows), targets), fullgraph=True)
    then()
    train(model, lambda step: loss_of(x[step], y[step]))


def compile_the_optimizer(model):
    optimizer = adam(model)
    update = compiled(lambda: optimizer.step())
    for step in range(10):
        loss = mse(model, step)
        optimizer.zero_grad()
        loss.backward()
        update()
        print(loss.item().hex())


def compile_the_whole_step(model):
    optimizer = adam(model)

    @compiled
    def train_step(rows, targets):
        loss = F.mse_loss(model(rows), targets)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        return loss

    for step in range(10):
        print(train_step(x[step], y[step]).item().hex())


def cleans_its_gradients(with_backward):
    model = mlp()
    optimizer = adam(model)
    model[0].weight.register_hook(lambda gradient: gradient / divisor)

    @compiled
    def update(loss):
        if with_backward:
            loss.backward()
        for weight in model.parameters():
            weight.grad.nan_to_num_(0, 0, 0)
        optimizer.step()

    for step in range(6):
        divisor = torch.tensor(float(step != 3))
        optimizer.zero_grad()
        loss = mse(model, step)
        if not with_backward:
            loss.backward()
        update(loss)
        print(loss.item().hex())


def healthy(what):
    globals()[f"compile_{what}"](mlp())
    print_counts()


def forward_fault(what):
    globals()[f"compile_{what}"](failing_model())


def attach_after_compiling(address):
    compile_a_function(failing_model(), then=lambda: tbdbg.attach(address, wait=False, break_on="nonfinite"))
    print_counts()


def careless_backend():
    def careless(graph, inputs):
        return lambda *args: [each / args[0].abs().sum().sign() for each in graph(*args)]

    model = mlp()
    double = torch.compile(lambda rows: rows * 2, backend=careless)
    x[4] = 0
    train(model, lambda step: model(double(x[step])).mean())  # origin


def compiled_dropout():
    train(torch.compile(nn.Sequential(*failing_model(), nn.Dropout(0.1)), backend="aot_eager"))


def rounds_on_request():
    """Run 200 steps for each line of input, and say how many of them ran compiled."""
    model = compiled(mlp())
    optimizer = adam(model)
    for _ in sys.stdin:
        runs.clear()
        for _ in range(200):
            mse(model, 0).backward()
            optimizer.step()
        print("compiled", len(runs) // 2, flush=True)


if __name__ == "__main__":
    run_case(globals())
