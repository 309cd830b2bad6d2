"""Jobs that note what they compute on the way to a fault, for a test to compare with the saved stop."""

import sys

import numpy as np
import torch
from cases import run_case
from digits import BadGradientNet, Net, cross_entropy, dataset, digits, noted, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset


def recent_steps(*features):
    """Note each step's loss, gradient norm and learning rate."""
    passes = 2 if "accumulation" in features else 1
    rate = torch.tensor(0.01) if "tensor_rate" in features else np.float64(0.01) if "numpy_rate" in features else 0.01
    clips = "clipping" in features or "clipping_one_layer" in features
    images, labels = digits(has_blank=False)
    images[90] = 0
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), rate, fused="fused" in features)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in features)
    total = 0
    noted["steps"] = []
    for number, (x, y) in enumerate(DataLoader(TensorDataset(images, labels), 8)):
        loss = cross_entropy(model, x, y) / passes
        scaler.scale(loss).backward()
        total += loss.item()
        if number % passes == passes - 1:
            if clips:
                scaler.unscale_(optimizer)
                clipped = model if "clipping" in features else model.fc
                unclipped = nn.utils.clip_grad_norm_(clipped.parameters(), 0.5).item()
            norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()
            norm = unclipped if "clipping" in features else norm
            noted["steps"].append(
                [total, norm / (1 if clips else scaler.get_scale()), float(schedule.get_last_lr()[0])]
            )
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
            total = 0


def note(name, tensor):
    noted.setdefault(name, []).append(tensor.detach().tolist())


def hooked(model):
    """Return the model with hooks that note its layers' outputs and their gradients, pass by pass."""

    def hook(name):
        def after(module, args, output):
            note(name, output)
            if output.requires_grad:
                output.register_hook(lambda gradient: note(f"{name}.grad", gradient))

        return after

    for name, layer in model.named_children():
        layer.register_forward_hook(hook(name))
    return model


def bad_gradient(passes):
    train(DataLoader(dataset(), 8), hooked(BadGradientNet()), passes=passes)


def bad_loss(passes):
    def compute(model, x, y):  # With this loss only the guilty row's gradients are NaN.
        return (model(x + 1).abs() / x.sum((1, 2, 3))[:, None]).mean()

    train(DataLoader(dataset(), 8), hooked(Net()), compute, passes)


def count_gradients():
    """Say in each backward pass, a replay's too, how many of the last layer's weights hold a gradient."""

    class Counting(BadGradientNet):
        def scale(self, x):
            x = super().scale(x)
            x.register_hook(count)  # It runs once every layer has its gradients.
            return x

    def count(gradient):
        print("gradients:", sum(each.grad is not None for each in model.fc.parameters()), file=sys.stderr)

    data = Subset(dataset(), range(48, 56))
    model = Counting()
    train(DataLoader(data, 8), model)


def batches_with_a_narrow_one():
    loader = DataLoader(dataset(has_blank=False), 8)
    return ((x[..., : 7 if number == 6 else 8], y) for number, (x, y) in enumerate(loader))


def error_in_a_layer():
    train(batches_with_a_narrow_one(), hooked(Net()))


def error_in_compiled_code():
    train(batches_with_a_narrow_one(), torch.compile(Net(), backend="eager"))


def error_in_the_loss():
    def compute(model, x, y):
        try:
            return F.cross_entropy(output := model(x), y)
        finally:
            output.sum()

    images, labels = digits(has_blank=False)
    labels[53] = 10
    train(DataLoader(TensorDataset(images, labels), 8), hooked(Net()), compute, passes=4)


def error_in_evaluation():
    data = dataset(has_blank=False)
    model = hooked(Net())
    train(DataLoader(Subset(data, range(48)), 8), model)
    with torch.no_grad():
        model.eval()(data.tensors[0][:8, :, :7])


def error_in_the_loader():
    class Broken(TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(index if index != 53 else 99)

    train(DataLoader(Broken(*digits(has_blank=False)), 8), hooked(Net()), passes=4)


def error_between_steps():
    data = dataset(has_blank=False)
    model = hooked(Net())
    train(DataLoader(Subset(data, range(48)), 8), model)
    noted["mean"] = model.norm.running_mean.tolist()
    return 1 / 0


if __name__ == "__main__":
    run_case(globals())
