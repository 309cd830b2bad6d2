"""Programs whose weights or buffers go bad by a route that no update takes, and healthy ones that look like them."""

import contextlib
import copy
import gc
import io
import json
import math
import multiprocessing
import os
import random
import subprocess
import sys

import torch
from cases import run_case
from torch import nn
from toy import adam, mlp, mse, train, x, y

import tb_debugger_plugin as tbdbg

STEPS = 12


class Tagger(nn.Module):
    """Most of its embedding's rows, and all of its spare head and its statistics, play no part in the loss."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(10, 4), nn.BatchNorm1d(4)
        self.head, self.spare = nn.Linear(4, 1), nn.Linear(4, 2)
        self.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
        self.register_buffer("mask", torch.full((3, 3), -math.inf).triu(1))
        self.register_buffer("prototypes", torch.randn(3, 4))

    def forward(self, tokens):
        return self.head(self.norm(self.embedding(tokens)))


def _by_loading(model, name, value):
    state = copy.deepcopy(model.state_dict())
    state[name].view(-1)[-1] = value
    model.load_state_dict(state)


def _by_replacing(model, name, value):
    tensor = model.state_dict(keep_vars=True)[name]
    tensor.data = tensor.data * value


ROUTES = [
    _by_loading,
    _by_replacing,
    lambda model, name, value: model.state_dict()[name].view(-1)[-1:].fill_(value),
    lambda model, name, value: model.state_dict()[name].add_(1).div_(0),
    lambda model, name, value: model.state_dict()[name].numpy().__setitem__(-1, value),
]


def _random_job(chance, is_healthy):
    """Its models are its own variables, and are freed as it returns. Return the name of what it has spoiled."""
    model = Tagger()
    average, optimizer = copy.deepcopy(model).requires_grad_(False), adam(model)
    prefix, target = chance.choice([("", model), ("average.", average)])
    name = chance.choice(
        [key for key, each in model.state_dict().items() if each.is_floating_point() and key != "mask"]
    )
    when, route, value = chance.randrange(STEPS), chance.choice(ROUTES), chance.choice([math.nan, math.inf])
    is_mid_step, saves = chance.random() < 0.3, chance.random() < 0.3
    print("spoiled", json.dumps(None if is_healthy else prefix + name), file=sys.stderr)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(torch.randint(5, (8,))).square().mean().backward()
        if step == when and is_mid_step and not is_healthy:
            route(target, name, value)
        optimizer.step()
        if step == when and not is_mid_step and not is_healthy:
            route(target, name, value)
        if saves:
            torch.save(average.state_dict(), io.BytesIO())


def random_jobs(seeds):
    for seed in range(seeds):
        with contextlib.redirect_stderr(io.StringIO()) as said:
            try:
                with tbdbg.check():
                    _random_job(random.Random(seed), is_healthy=seed % 5 == 0)
            except tbdbg.Fault as fault:
                print(fault, file=sys.stderr)
        print(json.dumps(said.getvalue()))


class Average:
    def __init__(self, model):
        self.module = copy.deepcopy(model)

    @torch.no_grad()
    def update(self, model, step):
        for mean, weight in zip(self.module.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight, 0.1).div_(float(step != 6))  # origin


def moving_average():
    model = mlp()
    ema, optimizer = Average(model), adam(model)
    for step in range(8):
        optimizer.zero_grad()
        mse(model, step).backward()
        optimizer.step()
        ema.update(model, step)
        if step % 2 == 0:
            torch.save(ema.module.state_dict(), "average.pt")


def moving_average_in_a_dict():
    model = mlp()
    train(model)
    average = {name: tensor / 0 for name, tensor in model.state_dict().items()}  # origin
    torch.save({"model": model.state_dict(), "ema": average, "scores": torch.tensor([math.nan])}, "last.pt")


def write_after_the_last_update():
    model = mlp()
    train(model)
    with torch.no_grad():
        model[0].weight[2] /= 0  # origin


def collected_with_its_trainer():
    trainer = [mlp()]
    trainer[0].trainer = trainer
    train(trainer[0])
    trainer[0][2].bias.data.numpy()[0] = math.nan
    del trainer
    gc.collect()


class Centre(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        if how == "attribute":
            self.centre = torch.zeros(1)
        else:
            self.register_buffer("centre", torch.zeros(1))

    def forward(self, outputs, count):
        centred = outputs - self.centre
        mean = outputs.detach().sum(0) * count / count  # origin
        if self.how == "data":
            self.centre.data.lerp_(mean, 0.01)
        else:
            self.centre = self.centre.lerp(mean, 0.01)
        return centred


def running_centre(how):
    model, centre = mlp(), Centre(how)
    train(model, lambda step: centre(model(x[step]), torch.tensor(float(step != 5))).square().mean())


def _in_place(weight):
    with torch.no_grad():
        weight -= 0.01 * weight.grad


def _through_data(weight):
    weight.data = weight.data - 0.01 * weight.grad


def by_hand_after_an_optimizer(how, bad_step):
    model = mlp()
    optimizer = adam(model)
    for step in range(10):
        model.zero_grad()
        scale = (model(x[step]).square().mean() * float(step != bad_step)).sqrt()  # origin
        (mse(model, step) + scale).backward()
        if step < 3 or step == 9:
            optimizer.step()
        else:
            list(map(globals()[f"_{how}"], model.parameters()))


def perturbing_its_weights():
    """As SAM does, it takes each gradient at a point nearby."""
    model = mlp()
    optimizer = adam(model)
    for step in range(10):
        mse(model, step).backward()
        shifts = [0.01 * weight.grad for weight in model.parameters()]
        torch._foreach_add_([weight.data for weight in model.parameters()], shifts)
        optimizer.zero_grad()
        mse(model, step).backward()
        torch._foreach_sub_([weight.data for weight in model.parameters()], shifts)
        optimizer.step()
        optimizer.zero_grad()


def with_placeholders_and_masks():
    model = mlp()
    model.register_buffer("threshold", torch.tensor(math.nan))
    model.register_buffer("lowest", torch.tensor(math.inf))
    model.register_buffer("mask", torch.zeros(4, 4))
    model.bound = nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
    train(model)
    model.mask.masked_fill_(torch.ones(4, 4).triu(1).bool(), -math.inf)
    model.lowest.copy_(y.min())


def _differentiate():
    mse(mlp(), 0).backward()


def with_a_child(kind):
    train(mlp())
    if kind == "command":
        subprocess.run([sys.executable, "-S", "-c", "pass"], check=True)
    elif kind == "idles":
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map(os.system, ["exit 0"]) == [0]
    else:
        child = multiprocessing.get_context("spawn").Process(target=_differentiate)
        child.start()
        child.join()


if __name__ == "__main__":
    run_case(globals())
