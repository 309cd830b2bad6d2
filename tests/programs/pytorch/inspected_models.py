"""Models and tensors to stop at and look into."""

import cProfile
import gc
import json
import pstats
import threading

import torch
from cases import run_case
from torch import nn

import tb_debugger_plugin as tbdbg

torch.manual_seed(0)


def train(model, compute, steps):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        loss = compute(step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def every_kind_of_tensor():
    class Pair(nn.Module):
        def forward(self, x):
            return {"low": x - 1, "high": x + 1}

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(2, 2)
            self.act = nn.ReLU(inplace=True)
            self.norm = nn.BatchNorm1d(2)
            self.lstm = nn.LSTM(2, 2)
            self.pair = Pair()
            self.tied = nn.Linear(2, 2)
            self.tied.weight = self.fc.weight

        def forward(self, x):
            x = self.fc(self.norm(self.act(self.fc(x))))
            return self.tied(self.pair(self.lstm(x)[0])["high"])

    model = Model()
    data = torch.randn(16, 2)
    train(model, lambda step: model(data).sum(), steps=2)


def second_model():
    model = nn.Sequential(
        nn.Linear(2, 3),  # first
        nn.Tanh(),
    )
    critic = nn.Sequential(nn.Linear(3, 1))
    train(model, lambda step: critic(model(torch.ones(1, 2))).sum(), steps=2)


def no_model():
    for step in range(3):
        assert tbdbg.watch("ramp", x := torch.arange(3.0) + step) is x
        tbdbg.watch("words", ["a", "<b>"])
        if step == 2:
            tbdbg.breakpoint()  # here
        tbdbg.step()


def watch_then_break():
    tbdbg.watch("ramp", torch.arange(3.0))
    tbdbg.breakpoint()


def inf_into_batch_norm():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    train(model, lambda step: model(torch.randn(4, 2) / (step - 1)).square().sum(), steps=4)
    print(json.dumps(all(each.isfinite().all() for each in model.state_dict().values())))


def large_tensor():
    big = torch.arange(4200 * 4096, dtype=torch.float64).reshape(4200, 4096)
    big[4100, 7] = torch.nan
    tbdbg.watch("big", big)
    tbdbg.step()
    tbdbg.step()


def compiled_model():
    """Print the number of graphs, and the steps that ran compiled."""
    graphs = []
    begun = []
    ran_compiled = []

    def backend(graph, inputs):
        def run(*args):
            ran_compiled.append(begun[-1])
            return graph(*args)

        graphs.append(graph)
        return run

    def compute(step):
        begun.append(step)
        if step == 2:
            tbdbg.breakpoint()
        return compiled(torch.ones(1, 2)).sum()

    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    train(model, compute, steps=6)
    print(json.dumps([len(graphs), ran_compiled]))


def ten_thousand_steps():
    """Print by how many the objects grow after the first thousand steps."""
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    optimizer = torch.optim.SGD(model.parameters())
    counts = []
    for step in range(10_000):
        mask = torch.tensor([0, -torch.inf])
        (model(torch.ones(1, 2)) + mask).softmax(-1).sum().backward()
        optimizer.step()
        if step in (1_000, 9_999):
            gc.collect()
            counts.append(len(gc.get_objects()))
    print(counts[1] - counts[0])


def backward_on_another_thread():
    model = nn.Sequential(nn.Linear(2, 3))
    thread = threading.Thread(target=model(torch.ones(1, 2)).sum().backward)
    thread.start()
    thread.join()


def containers():
    a = torch.ones(2, requires_grad=True) * 2
    b = torch.zeros(3)
    heads = [a, b]
    assert tbdbg.watch("heads", heads) is heads
    tbdbg.watch("parts", {"pair": (a, None, 1.5), "largest": b.max(0)})
    tbdbg.watch("numbers", [[1, 2], [3, 4]])
    tbdbg.watch("many", [b] * 100)
    tbdbg.watch("odd", [object(), nn.ReLU()])
    tbdbg.breakpoint()


def loose_modules_and_weights(count):
    """Print the number of Python calls in the first step."""
    layers = [nn.Linear(1, 1) for _ in range(count)]
    loose = [torch.ones(1, requires_grad=True) for _ in range(count)]
    optimizer = torch.optim.SGD([*loose, *nn.ModuleList(layers).parameters()])
    with cProfile.Profile() as profile:
        sum(layer(weight) for layer, weight in zip(layers, loose, strict=True)).backward()
        optimizer.step()
    print(pstats.Stats(profile).total_calls)


def long_validation_with_a_mask():
    """Print the MiB of tensors that are alive at the end."""
    model = nn.Linear(4, 4)
    keys = torch.randn(16, 128, 4)
    train(model, lambda step: model(keys).mean(), steps=2)
    with torch.no_grad():
        for _ in range(200):
            mask = torch.zeros(16, 128, 128).masked_fill(torch.ones(128, 128).triu(1).bool(), -torch.inf)
            (model(keys) @ keys.mT + mask).softmax(-1)
    print(sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor) >> 20)


if __name__ == "__main__":
    run_case(globals())
