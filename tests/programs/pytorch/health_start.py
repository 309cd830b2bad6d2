"""A run that starts badly, or only seems to: `health_start.py CASE...`.

Each case changes `job` ahead of the training loop.
"""

import sys
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 10))  # made
saved = {key: each.clone() for key, each in model.state_dict().items()}


def batch():
    return torch.rand(16, 48), torch.randint(10, (16,))


job = SimpleNamespace(model=model, scale=1, criterion=F.cross_entropy, batches=[batch() for _ in range(6)])


class Stream(data.IterableDataset):
    def __init__(self, seed_of_worker, is_constant=False):
        self.seed_of_worker, self.is_constant = seed_of_worker, is_constant

    def __iter__(self):
        for count in range(3):
            torch.manual_seed(self.seed_of_worker(data.get_worker_info().id) + 10 * count * (not self.is_constant))
            yield batch()


def load(state, into=model):
    into.load_state_dict(state, strict=False)  # load


def prefixed():
    load({f"module.{key}": each for key, each in saved.items()})


def prefixed_and_then_right():
    prefixed()
    model.load_state_dict(saved)


def prefixed_and_then_loaded_into_its_parts():
    prefixed()
    load(model[0].state_dict(), into=model[0])


def pixels():
    job.scale = 255


def pixels_with_two_classes():
    pixels()
    job.criterion = lambda scores, y: F.binary_cross_entropy_with_logits(scores[:, 0], (y > 4).float())


def pixels_that_the_model_scales_and_a_sum():
    pixels()
    model.insert(0, nn.BatchNorm1d(48))
    job.criterion = nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1)


def pixels_and_a_regression():
    pixels()
    job.criterion = lambda scores, y: F.mse_loss(scores[:, 0], y.float())


def large_weights():
    nn.init.normal_(model[2].weight, std=8)


def large_weights_with_classes_on_a_middle_axis():
    large_weights()
    job.criterion = lambda scores, y: F.cross_entropy(scores[:, :, None], y[:, None])


def large_weights_from_a_checkpoint():
    large_weights()
    model.load_state_dict(model.state_dict())


def large_weights_that_were_trained():
    model[2].weight.data = 8 * torch.randn(10, 1) @ torch.randn(1, 64) + torch.randn(10, 64)


def a_temperature():
    job.criterion = lambda scores, y: F.cross_entropy(100 * F.normalize(scores), y)


def pixels_that_a_later_layer_scales_and_a_temperature():
    pixels()
    a_temperature()
    model.insert(1, nn.BatchNorm1d(64))


def tied_embeddings():
    job.model = nn.Sequential(nn.Embedding(10, 64), nn.LayerNorm(64), nn.Linear(64, 10))  # head
    job.model[2].weight = job.model[0].weight
    job.batches = [(torch.randint(10, (16,)), y) for _, y in job.batches]


def a_large_head_beside_embeddings():
    tied_embeddings()
    job.model[2].weight = nn.Parameter(2 * torch.randn(10, 64))


def one_seed_in_all_workers():
    job.batches = data.DataLoader(Stream(lambda worker: 0), batch_size=None, num_workers=2)


def a_seed_for_each_worker():
    job.batches = data.DataLoader(Stream(lambda worker: worker), batch_size=None, num_workers=2)


def one_batch_from_all_workers():
    job.batches = data.DataLoader(Stream(lambda worker: 0, is_constant=True), batch_size=None, num_workers=2)


for case in sys.argv[1:]:
    globals()[case]()
optimizer = torch.optim.Adam(job.model.parameters(), 1e-3)
for x, y in job.batches:  # loop
    loss = job.criterion(job.model(job.scale * x), y)  # call
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
