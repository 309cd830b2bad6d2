"""NaNs that come into a step from outside: in the data, from a loader, or in a weight."""

import numpy as np
import torch
from cases import run_case
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate
from toy import mlp, train, x, y


def bad_data(how):
    if how == "input":
        x[3, 1, 1] = torch.nan
    elif how == "target":
        y[3, 0] = torch.inf
    elif how == "numpy":
        x.numpy()[3, 1, 1] = np.nan
    model = mlp()
    batches = iter(DataLoader(list(zip(x, y, strict=True)), batch_size=1))

    def compute(step):
        rows, targets = next(batches)
        return F.mse_loss(model(rows), targets)

    train(model, compute)


def python_number(number):
    model = mlp()
    train(model, lambda step: model(x[step]).mean() * (float(number) if step == 3 else 1))  # origin


def weight_loaded_bad():
    model = mlp()
    model[2].bias.detach().numpy()[0] = np.nan
    train(model)


def pretrained_embedding(is_frozen):
    table = np.ones((20, 4), "float32")
    table[6, 1] = np.nan
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.tensor(table), freeze=is_frozen), nn.Linear(4, 1))
    train(model, lambda step: model(torch.tensor([0, step])).mean())


class Rows(Dataset):
    """Forty random rows, of which number 13 is blank."""

    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.transform(torch.rand(4) * (index != 13)), torch.ones(1)


def train_on_rows(transform=lambda row: row, transform_batch=lambda rows: rows, workers=0):
    def collate(pairs):
        rows, targets = default_collate(pairs)
        return transform_batch(rows), targets

    def compute(step):
        rows, targets = next(batches)
        return F.mse_loss(model(rows.double().float()), targets)

    model = mlp()
    batches = iter(DataLoader(Rows(transform), 4, sampler=range(39, -1, -1), collate_fn=collate, num_workers=workers))
    train(model, compute)


def op_in_a_dataset():
    train_on_rows(lambda row: row / row.sum())  # origin


def numpy_in_a_dataset():
    train_on_rows(lambda row: torch.from_numpy(np.log(row.numpy())))  # origin


def op_in_a_collate_fn():
    train_on_rows(transform_batch=lambda rows: rows.log())  # origin


def op_in_a_worker():
    train_on_rows(lambda row: row.log(), workers=2)


def op_in_an_iterable_dataset():
    class Stream(IterableDataset):
        def __iter__(self):
            for index in range(40):
                yield torch.full((4,), 13.0 - index).reciprocal()  # origin

    model = mlp()
    batches = iter(DataLoader(Stream(), 4))
    train(model, lambda step: model(next(batches).clone() * 0).mean())


if __name__ == "__main__":
    run_case(globals())
