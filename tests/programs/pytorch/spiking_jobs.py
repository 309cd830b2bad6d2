"""Jobs that go wrong without a NaN: `spiking_jobs.py JOB`."""

import sys

import torch
from torch import nn
from torch.nn import functional as F
from whole_job_pieces import mlp, sentences, tiny_gpt2, update


def unnormalised_batch():
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    patterns = torch.rand(4, 1, 8, 8)

    for step in range(60):
        labels = torch.randint(4, (32,))
        images = 0.2 * patterns[labels] + 0.8 * torch.rand(32, 1, 8, 8)
        if step == 30:
            images = images * 255
        update(optimizer, F.cross_entropy(model(images), labels))


def back_to_chance():
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    patterns = torch.rand(10, 16)

    for step in range(120):
        labels = torch.randint(10, (32,))
        x = patterns[labels] + 0.1 * torch.randn(32, 16)
        if step == 100:
            x[7] *= 255  # Batch norm then makes all the other rows alike.
        update(optimizer, F.cross_entropy(model(x), labels))


def sentinel_target():
    model = mlp(8, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    teacher = torch.randn(8, 1)

    for step in range(700):
        x = torch.randn(64, 8)
        y = x @ teacher + 0.3 * torch.randn(64, 1)
        if step == 600:
            y[17] = 9999
        update(optimizer, F.mse_loss(model(x), y))


def shuffled_labels():
    model = mlp(8, 5)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    teacher = torch.randn(8, 5)

    for step in range(550):
        x = torch.randn(128, 8)
        labels = (x @ teacher).argmax(1)
        if step == 500:
            labels = labels[torch.randperm(128)]
        update(optimizer, F.cross_entropy(model(x), labels))


def learning_rate_jump():
    model = mlp(8, 5)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    teacher = torch.randn(8, 5)

    for step in range(240):
        if step == 200:
            optimizer.param_groups[0]["lr"] = 1.0
        x = torch.randn(64, 8)
        update(optimizer, F.cross_entropy(model(x), (x @ teacher).argmax(1)))


def gradient_spike_with_a_calm_loss():
    model = mlp(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    teacher = torch.randn(8, 4)

    for step in range(200):
        x = torch.randn(32, 8)
        predicted = model(x)
        truth = x @ teacher + torch.randn(32, 4)
        if step == 150:
            # The root below is all but vertical where an error is nearly 0.
            truth[3] = predicted[3].detach() + 1e-6
        update(optimizer, ((predicted - truth).abs().sum(1) + 1e-12).pow(0.25).mean())


def gpt_with_a_rising_rate_in_bfloat16():
    model = tiny_gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.05)

    for _ in range(190):
        tokens = sentences(8, 12)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        update(optimizer, loss)
        schedule.step()


def diverging_from_the_start():
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.1)
    teacher = torch.randn(8, 1)

    for _ in range(60):
        x = torch.randn(256, 8)
        update(optimizer, F.mse_loss(model(x), x @ teacher))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
