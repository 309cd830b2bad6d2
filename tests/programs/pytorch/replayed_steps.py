"""Steps that are hard to record or to run again."""

import dataclasses
import random
import weakref

import numpy as np
import torch
from cases import run_case
from torch import nn
from torch.nn import functional as F
from toy import Root, adam, mlp, train, x, y


def loss_in_an_attribute():
    class Body(nn.Linear):
        def forward(self, z):
            hidden = super().forward(z)
            self.penalty = (hidden * z[0, 0]).square().sum().sqrt()  # origin
            return hidden

    model = Body(4, 1)
    x[4, 0, 0] = 0
    train(model, lambda step: model(x[step]).mean() + model.penalty)


def features_that_a_hook_collects():
    features = []
    x[4] = 0
    model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Linear(3, 1))
    model[0].register_forward_hook(lambda module, given, output: features.append(output[:, :2]))
    train(model, lambda step: model(x[step]).mean() + features.pop().square().sum().sqrt())  # origin


def distribution_that_a_module_returns():
    class Policy(nn.Linear):
        def forward(self, z):
            mean = super().forward(z)
            return torch.distributions.Normal(mean, (mean * z[0, 0]).square().sqrt() + 1)  # origin

    model = Policy(4, 1)
    x[4, 0, 0] = 0
    train(model, lambda step: model(x[step]).rsample().square().mean())


def function_that_computes_in_numpy():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, z: torch.from_numpy(z.detach().numpy() * 2))
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    model = mlp()
    train(model, lambda step: (Double.apply(model(x[step])) * (step - 4)).square().sum().sqrt())  # origin


def batch_in_a_dataclass():
    class Head(nn.Module):
        def forward(self, batch):
            return (batch.rows * batch.scale).square().sum().sqrt()  # origin

    Batch = dataclasses.make_dataclass("Batch", ["rows", "scale"])
    model = mlp()
    head = Head()
    train(model, lambda step: head(Batch(model(x[step]), step - 4)))


def count_in_the_module():
    class Timed(nn.Linear):
        def __init__(self):
            super().__init__(4, 1)
            self.calls = 0

        def forward(self, z):
            self.calls += 1
            return super().forward(z) / (5 - self.calls)  # origin

    train(Timed())


def pythons_and_numpys_generators():
    class Noisy(nn.Linear):
        def forward(self, z):
            return super().forward(z) / (random.random() + np.random.rand() - draws[4])  # origin

    def seed():
        random.seed(0)
        np.random.seed(0)

    seed()
    draws = [random.random() + np.random.rand() for _ in range(5)]
    seed()
    train(Noisy(4, 1))


def dict_that_the_model_empties():
    class Popping(nn.Linear):
        def forward(self, batch):
            return super().forward(batch.pop("rows")) / batch.pop("divisor")  # origin

    model = Popping(4, 1)
    train(model, lambda step: model({"rows": x[step], "divisor": step - 4}).mean())


def large_input_that_the_model_overwrites():
    class InPlace(nn.Linear):
        def forward(self, z):
            return super().forward(z.log_())  # origin

    model = InPlace(4, 1)
    train(model, lambda step: model(torch.full((100_000, 4), 3.5 - step).abs() * (1 if step != 4 else -1)).mean())


def teacher_of_several_views():
    model = mlp()
    teacher = nn.Sequential(Root(), nn.Linear(4, 1))
    x[4, :, 0] = -100

    def compute(step):
        with torch.no_grad():
            targets = [teacher(view) for view in (x[step], x[0], x[1])]
        return F.mse_loss(model(x[0]), sum(targets))

    train(model, compute)


def teacher_without_gradients():
    model = mlp()
    teacher = nn.Sequential(nn.Dropout(0.1), Root(), nn.Linear(4, 1))
    x[4, :, 0] = -100

    def compute(step):
        with torch.no_grad():
            target = teacher(x[step]).detach() * 2
        return F.mse_loss(model(x[step]), target)

    train(model, compute)


def batches_in_one_buffer(rows, filled_by):
    model = nn.Sequential(Root(), nn.Linear(4, 1))
    optimizer = adam(model)
    buffer = torch.empty(rows, 4)
    for index in range(12):
        batch = torch.full((rows, 4), -100.0 if index == 6 else 1.0)
        if filled_by == "copy":
            buffer.copy_(batch)
        else:
            buffer[:] = batch
        model(buffer).mean().backward()
        if index % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()


def gan():
    class Generator(nn.Linear):
        def forward(self, noise):
            return super().forward(noise).square().sqrt()  # origin

    model = mlp()
    generator = Generator(4, 4, bias=False)
    x[4, 0] = 0
    for_model = adam(model)
    for_generator = adam(generator)
    for step in range(10):
        model.zero_grad()
        model(y[step].expand(8, 4)).mean().backward()
        fake = generator(x[step])
        (-model(fake.detach())).mean().backward()
        for_model.step()
        generator.zero_grad()
        model(fake).mean().backward()
        for_generator.step()


def two_optimizers_for_one_pass():
    model = mlp()
    table = nn.Embedding(10, 1)
    table.weight.data[4] = 0
    optimizers = adam(model), torch.optim.SGD(table.parameters())
    for step in range(10):
        length = table(torch.tensor(step)).square().sqrt()  # origin
        (model(x[step]) * length).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def edited_gradients():
    model = mlp()
    optimizer = adam(model)
    for step in range(10):
        optimizer.zero_grad()
        (model(x[step]) * 0).sqrt().mean().backward()
        for weight in model.parameters():
            weight.grad.nan_to_num_(0, 0, 0).add_(float(step != 4))
            weight.grad /= weight.grad.norm()  # origin
        optimizer.step()


def under_vmap():
    def length(z):
        return z.square().sum().sqrt()  # origin

    model = mlp()
    train(model, lambda step: torch.vmap(length)(model(x[step]) * (step != 4)).mean())


def unrepeatable():
    class Ticking(nn.Module):
        def forward(self, z):
            return z / (next(ticks) % 4 - 3)

    def compute(step):
        kept["output"] = model(x[step])
        return ticking(kept["output"]).mean()

    ticks = iter(range(99))
    kept = {}
    model = mlp()
    ticking = Ticking()
    train(model, compute)


def count_reads(optimizer_name):
    """Print how often six healthy steps read a tensor."""
    reads = []

    def counting(method):
        def read(tensor, *args):
            reads.append(method.__name__)
            return method(tensor, *args)

        return read

    model = mlp()
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters())
    for count in range(16):
        step = count % 10
        if count == 10:  # Health samples steps 8 and 16, and none between them.
            for name in ("tolist", "item", "__float__", "__bool__", "numpy"):
                setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name)))
        for _ in range(2):
            F.mse_loss(model(x[step].abs().log1p()), y[step]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        before = len(reads)
        optimizer.step()
        optimizer.zero_grad()
        reads[before:] = [each for each in reads[before:] if each != "item"]  # Adam reads its own count of steps.
    print(len(reads))


def count_batches_alive():
    """Print the most large batches that were alive at once."""
    alive = []
    counts = []

    def batch():
        rows = torch.ones(500_000, 4)
        alive.append(weakref.ref(rows))
        counts.append(sum(each() is not None for each in alive))
        return rows

    model = mlp()
    optimizer = adam(model)
    for _ in range(2):
        for _ in range(20):
            model(batch()).mean().backward()
        optimizer.step()
        with torch.no_grad():
            sum(model(batch()).mean() for _ in range(20))
    print(max(counts))


def count_outputs_alive(logging):
    """Print how many steps' outputs were alive at once, in a loop that logs in this way after each update."""
    log = {
        "cast": lambda output, loss: (output.to("cpu").float().argmax(1), loss.float().item()),
        "in_place": lambda output, loss: output.mul_(2),
        "total": lambda output, loss: torch.zeros(()).add_(2 * loss),
        "module": lambda output, loss: nn.Identity()(output),
    }[logging]
    model, alive, counts = mlp(), [], []
    optimizer = adam(model)
    for step in range(10):
        output = model(x[step])
        loss = F.mse_loss(output, y[step])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(output, loss)
        alive.append(weakref.ref(output))
        counts.append(sum(each() is not None for each in alive))
    print(max(counts))


if __name__ == "__main__":
    run_case(globals())
