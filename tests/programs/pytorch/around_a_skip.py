"""Ordinary code around an update whose batch is bad. With `is_twin`, the program leaves that update out by itself."""

import torch
from cases import run_case
from digits import noted
from torch import nn


class Momentum(torch.optim.Optimizer):
    """It needs every gradient, counts its calls, and moves the weights even if the gradients are zeros."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01, "calls": 0})

    def step(self, closure=None):
        loss = closure() if closure else None
        self.param_groups[0]["calls"] += 1
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                weight.sub_(velocity.mul_(0.9).add_(weight.grad), alpha=self.param_groups[0]["lr"])
        return loss


class Inheriting(torch.optim.AdamW):
    pass


def batches(is_twin):
    for step in range(5):
        x = torch.rand(4, 2) + 0.5
        x[1, 0] = -1 if step == 2 else 1
        if not (is_twin and step == 2):
            yield x


def start(make_optimizer):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    return model, make_optimizer(model.parameters())


def finish(model, *optimizers):
    noted["weights"] = [each.tolist() for each in model.parameters()]
    noted["calls"] = [each.param_groups[0].get("calls") for each in optimizers]


def logs_and_zeroes_by_hand(is_twin):
    model, optimizer = start(Inheriting)
    for x in batches(is_twin):
        model(x.log()).square().mean().backward()
        optimizer.step()
        for weight in model.parameters():
            assert weight.grad.norm().isfinite()
            weight.grad.zero_()
    finish(model, optimizer)


def keeps_the_method(is_twin):
    model, optimizer = start(Momentum)
    step = optimizer.step
    for x in batches(is_twin):
        optimizer.zero_grad()
        model(x.log()).square().mean().backward()
        step()
    finish(model, optimizer)


def two_optimizers(is_twin):
    model, _ = start(list)
    optimizers = [Momentum(layer.parameters()) for layer in model]
    for x in batches(is_twin):
        model.zero_grad()
        model(x.log()).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    finish(model, *optimizers)


def with_a_closure(is_twin, make_optimizer=Momentum):
    model, optimizer = start(make_optimizer)
    for x in batches(is_twin):

        def closure(x=x):
            optimizer.zero_grad()
            loss = model(x.log()).square().mean()
            loss.backward()
            return loss

        assert optimizer.step(closure).shape == ()
    finish(model, optimizer)


def with_lbfgs(is_twin):
    with_a_closure(is_twin, lambda weights: torch.optim.LBFGS(weights, lr=0.1, max_iter=2))


def with_sparse_gradients(is_twin):
    torch.manual_seed(0)
    model = nn.Embedding(4, 2, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    for x in batches(is_twin):
        optimizer.zero_grad()
        (model(torch.arange(4)) * x.log()).sum().backward()
        optimizer.step()
        assert model.weight.grad.coalesce().values().isfinite().all()
    finish(model, optimizer)


def in_a_compiled_step(is_twin, make_optimizer=Momentum):
    model, optimizer = start(make_optimizer)

    @torch.compile(backend="eager")
    def train(x):
        optimizer.zero_grad()
        model(x.log()).square().mean().backward()
        optimizer.step()

    for x in batches(is_twin):
        train(x)
    noted["weights"] = [each.tolist() for each in model.parameters()]


if __name__ == "__main__":
    run_case(globals())
