"""Jobs that fail and note their own state, and that are then restored from their saved stop.

`fail JOB` trains until the fault. `restore JOB FOLDER` builds the job anew, and runs the saved pass again.
"""

import random
from pathlib import Path

import numpy as np
import torch
from cases import run_case
from digits import BadGradientNet, Net, adam, cross_entropy, digits, noted, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

import tb_debugger_plugin as tbdbg


def bits(tensor):
    return tensor.detach().double().flatten().numpy().tobytes().hex() if torch.is_tensor(tensor) else repr(tensor)


def state_of(model, optimizer):
    inner = getattr(model, "module", getattr(model, "_orig_mod", model))
    slots = [{key: bits(each) for key, each in optimizer.state.get(w, {}).items()} for w in model.parameters()]
    groups = [{key: bits(each) for key, each in group.items() if key != "params"} for group in optimizer.param_groups]
    modes = [each.training for each in inner.modules()], [each.requires_grad for each in model.parameters()]
    return [[bits(each) for each in (*model.parameters(), *model.buffers())], slots, groups, modes]


class Job:
    """A model with dropout and batch norm. Each other job differs from it in one respect."""

    passes = 1
    make_model = BadGradientNet
    make_optimizer = staticmethod(adam)
    compute = staticmethod(cross_entropy)

    def make_data(self):
        return TensorDataset(*digits())

    def prepare(self, model):
        """Return the model as the failing run uses it. The restoring run does without."""
        return model

    def end_step(self):
        pass


class Accumulation(Job):
    passes = 4


class FirstStep(Job):
    def make_data(self):
        return Subset(super().make_data(), range(50, 96))


class ScheduleAndTwoGroups(Job):
    def make_optimizer(self, model):
        weights = list(model.parameters())
        groups = [{"params": weights[:2], "momentum": 0.5}, {"params": weights[2:]}]
        optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return optimizer

    def end_step(self):
        self.schedule.step()


class TensorAsTheRate(Job):
    def make_optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), torch.tensor(0.1))


class TiedWeightsAndALayerUsedTwice(Job):
    class Tied(BadGradientNet):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(10, 10)
            self.second = nn.Linear(10, 10)
            self.second.weight = self.first.weight
            self.third = nn.Sequential(self.first, nn.BatchNorm1d(10))

        def forward(self, x):
            return self.third(self.second(self.first(super().forward(x))))

    make_model = Tied


class FrozenLayerInEvalMode(Job):
    def prepare(self, model):
        model.norm.eval().requires_grad_(False)
        return model


class SavedFromDDP(Job):
    def prepare(self, model):
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        return nn.parallel.DistributedDataParallel(model)


class Compiled(Job):
    def make_model(self):
        return torch.compile(BadGradientNet(), backend="eager")


class Bfloat16Weights(Job):
    def make_data(self):
        images, labels = digits()
        return TensorDataset(images.bfloat16(), labels)

    def make_model(self):
        return BadGradientNet().bfloat16()


class Autocast(Job):
    compute = staticmethod(torch.autocast("cpu", torch.bfloat16)(cross_entropy))


class PythonsAndNumPysGenerators(Job):
    class Drawing(BadGradientNet):
        def forward(self, x):
            return super().forward(x) * random.random() + torch.tensor(np.random.rand(10))

    make_model = Drawing


class LossByHandThatDraws(Job):
    def make_model(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 10, bias=False))

    def compute(self, model, x, y):
        out = model(x)
        return (F.one_hot(y, 10) * out).sum() + (out.square().sum(1).sqrt() * torch.rand(8)).sum()


class LabelOutOfRange(Job):
    make_model = Net

    def make_data(self):
        images, labels = digits(has_blank=False)
        labels[53] = 10
        return TensorDataset(images, labels)


def fail(name):
    """Note each pass's loss, and the state as each step begins."""
    job = globals()[name]()
    data = job.make_data()
    model = job.prepare(job.make_model())
    optimizer = job.make_optimizer(model)
    for number, (x, y) in enumerate(DataLoader(data, 8)):
        if number % job.passes == 0:
            noted.update(state=state_of(model, optimizer), losses=[])
        loss = job.compute(model, x, y)
        noted["losses"].append(bits(loss))
        (loss / job.passes).backward()
        if number % job.passes == job.passes - 1:
            optimizer.step()
            optimizer.zero_grad()
            job.end_step()


def restore(name, folder):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1)
    job = globals()[name]()
    model = job.make_model()
    optimizer = job.make_optimizer(model)
    batch = tbdbg.load(folder).restore(model, optimizer)
    noted["state"] = state_of(model, optimizer)
    try:
        loss = job.compute(model, batch["input"], batch["labels"])
    except IndexError as error:
        noted["error"] = str(error)
        return
    noted["loss"] = bits(loss)
    loss.backward()
    noted["is_finite"] = all(each.grad.isfinite().all() for each in model.parameters() if each.requires_grad)


def misfits():
    """Try to restore a stop into what does not fit it. Note each refusal, under the words that it should have."""

    def changed(model, **parts):
        for name, part in parts.items():
            setattr(model, name, part)
        return model

    def weights(model):
        return [bits(each) for each in model.parameters()]

    def attempt(model, make_optimizer=adam, **options):
        optimizer = make_optimizer(model)
        before = state_of(model, optimizer), bits(torch.get_rng_state())
        try:
            stop.restore(model, optimizer, **options)
        except ValueError as error:
            assert before == (state_of(model, optimizer), bits(torch.get_rng_state()))
            return str(error)

    def attempt_alone(model, **options):
        try:
            stop.restore(model, **options)
        except (ValueError, TypeError) as error:
            return str(error)
        return weights(model)

    def compute(model, x, y):
        return cross_entropy(model, x, y) + teacher(images[:2]).detach().sum()

    images, labels = digits()
    teacher = Net().eval()
    model = Net()
    folder = Path("misfits_stops")
    try:
        with tbdbg.check(save=folder):
            train(DataLoader(TensorDataset(images, labels), 8), model, compute)
    except tbdbg.Fault:
        stop = tbdbg.load(folder)
    tied = Net()
    tied.norm.bias = tied.conv.bias
    narrow = changed(Net(), fc=nn.Linear(72, 9))
    said = {
        "fc.weight is float32 [9, 72], and was saved as float32 [10, 72]": attempt(narrow),
        "is float64": attempt(Net().double()),
        "lacks the saved weight fc.bias": attempt(changed(Net(), fc=nn.Linear(72, 10, bias=False))),
        "the stop lacks its weights more.weight": attempt(changed(Net(), more=nn.Linear(1, 1))),
        "lacks the saved buffers": attempt(changed(Net(), norm=nn.GroupNorm(1, 2))),
        "norm.bias is tied to conv.bias": attempt(tied),
        "the saved optimizer is Adam": attempt(Net(), lambda model: torch.optim.SGD(model.parameters())),
        "no saved optimizer has these weights": attempt(Net(), lambda model: adam(model.fc)),
        "none of the model's weights": attempt(Net(), lambda model: adam(Net())),
        "no saved weight starts with 'student'": attempt(Net(), prefix="student"),
        "choose one with prefix='' or prefix='teacher'": attempt_alone(Net()),
        "not dict": attempt_alone({}),
    }
    assert attempt(Net()) is None
    assert attempt_alone(Net(), prefix="teacher") == weights(teacher)
    assert attempt_alone(nn.Linear(72, 10), prefix="fc.") == weights(model.fc)
    file = next(stop.path.glob("*.safetensors"))
    file.write_bytes(file.read_bytes().replace(model.fc.bias.detach().numpy().tobytes(), bytes(40)))
    noted.update(said | {"is damaged": attempt(Net())})


if __name__ == "__main__":
    run_case(globals())
