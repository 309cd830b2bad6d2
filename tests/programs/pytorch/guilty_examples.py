"""The ways in which the blank image, number 53, can travel from its data set to the fault."""

import random

import torch
from cases import run_case
from digits import BadGradientNet, Net, cross_entropy, dataset, digits, shuffled, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    default_collate,
    random_split,
)


class Augmenting(Dataset):
    def __init__(self, images, labels):
        self.images = images
        self.labels = labels
        self.transform = nn.Dropout(0.1)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]) * torch.rand(1, 8, 8), self.labels[index]


def train_changing(change):
    train(change(x, y) for x, y in shuffled(dataset()))


def train_collating(data, change):
    train(shuffled(data, collate_fn=lambda pairs: default_collate(change(pairs))))


def train_as_a_critic(data, noise):
    def compute(model, x, y):
        return model(x).mean() - model(generator(noise.clone()).view_as(x)).mean()

    generator = nn.Linear(4, 64, bias=False)
    train(shuffled(data), compute=compute)


def innocent_label():
    return (digits()[1][53] + 1) % 10


# The example can be known in these.


def shuffling():
    train(shuffled(dataset()))


def workers():
    train(DataLoader(dataset(), 8, shuffle=True, num_workers=2, prefetch_factor=3))


def second_epoch_of_persistent_workers():
    loader = DataLoader(dataset(), 8, shuffle=True, num_workers=2, persistent_workers=True)
    next(iter(loader))
    train(loader)


def nested_subsets():
    train(shuffled(Subset(random_split(dataset(), [96, 0])[0], range(95, -1, -1))))


def distributed_sampler():
    data = dataset()
    samplers = [DistributedSampler(data, 2, rank) for rank in (0, 1)]
    train(DataLoader(data, 8, sampler=next(each for each in samplers if 53 in each)))


def batches_of_one():
    train(DataLoader(dataset(), 1, sampler=range(50, 60)))


def batch_sampler_that_indexes_the_dataset():
    data = dataset()
    train(DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 16, False)))


def accumulation():
    train(DataLoader(dataset(), 8), passes=4)


def bad_gradient():
    train(shuffled(dataset()), BadGradientNet())


def bad_gradient_under_accumulation():
    train(DataLoader(dataset(), 8), BadGradientNet(), passes=4)


def nan_in_the_data():
    images, labels = digits()
    images[53, 0, 2, 2] = torch.nan
    train(shuffled(TensorDataset(images, labels)))


def nan_in_the_labels():
    images, _ = digits(has_blank=False)
    labels = torch.rand(96, 10)
    labels[53, 3] = torch.nan
    train(shuffled(TensorDataset(images, labels)))


def nan_from_the_loops_own_op():
    train_changing(lambda x, y: (x / x.amax((1, 2, 3), keepdim=True), y))


def cast():
    train_changing(lambda x, y: (x.double().float(), y))


def scaled_input():
    train_changing(lambda x, y: (x * 3, y))


def loop_that_reverses():
    train_changing(lambda x, y: (x.flip(0), y.flip(0)))


def loop_that_filters():
    dropped = innocent_label()
    train_changing(lambda x, y: (x[y != dropped], y[y != dropped]))


def loop_that_augments():
    train_changing(lambda x, y: (x * torch.rand_like(x), y))


def loop_that_reorders_and_augments():
    def change(x, y):
        order = torch.randperm(len(x))
        return (x * torch.rand_like(x))[order], y[order]

    train_changing(change)


def loop_that_crops_and_has_no_labels():
    def compute(model, x, _):
        return model(F.pad(x.flip(-1)[..., 1:] / x.std(), (1, 0)).sqrt()).square().mean()

    train(shuffled(dataset()), compute=compute)


def loop_that_works_in_place_and_has_no_labels():
    train(shuffled(dataset()), compute=lambda model, x, _: model(x.mul_(9).sin_().abs_()).square().mean())


def loop_that_splits():
    loader = DataLoader(dataset(), 32, shuffle=True)
    train((part for x, y in loader for part in zip(x.chunk(4), y.chunk(4), strict=True)), passes=4)


def collate_fn_that_sorts():
    train_collating(dataset(), lambda pairs: sorted(pairs, key=lambda pair: int(pair[1])))


def collate_fn_that_shuffles():
    train_collating(dataset(), lambda pairs: random.Random(1).sample(pairs, len(pairs)))


def collate_fn_that_filters():
    dropped = innocent_label()
    train_collating(dataset(), lambda pairs: [pair for pair in pairs if pair[1] != dropped])


def collate_fn_over_an_augmenting_dataset():
    train_collating(Augmenting(*digits()), lambda pairs: pairs)


def validation_loader_beside_it():
    def batches():
        for batch in shuffled(TensorDataset(images, labels)):
            with torch.no_grad():
                model(next(iter(DataLoader(TensorDataset(images[:40]), 16)))[0])
            yield batch

    images, labels = digits()
    model = Net()
    train(batches(), model)


def program_that_dies_of_it():
    def compute(model, x, y):
        loss = F.cross_entropy(model(x), y)
        assert not loss.isnan()
        return loss

    train(shuffled(dataset()), compute=compute)


def table_ahead_of_the_batch():
    class WithTable(Net):
        def forward(self, table, x):
            return super().forward(x) + table.sum()

    train(shuffled(dataset()), WithTable(), lambda model, x, y: F.cross_entropy(model(torch.ones(3, 5), x), y))


def mixed_precision():
    train(shuffled(dataset()), compute=torch.autocast("cpu", torch.bfloat16)(cross_entropy))


def compiled_model():
    train(shuffled(dataset()), torch.compile(Net(), backend="eager"))


def compiled_function():
    train(shuffled(dataset()), compute=torch.compile(cross_entropy, backend="eager"))


def tokens_with_time_first():
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(50, 4, padding_idx=0)
            self.rnn = nn.RNN(4, 50)

        def forward(self, x):
            x = self.embed(x)
            return self.rnn(x / x.norm(dim=-1, keepdim=True))[0].flatten(0, 1)

    torch.manual_seed(0)
    tokens = torch.randint(1, 50, (96, 12))
    tokens[53, 4] = 0
    train(((each[:, :-1].t(), each[:, 1:].t().flatten()) for each in DataLoader(tokens, 8, shuffle=True)), Words())


def across_ranks():
    """Run it under torchrun."""
    data = dataset()
    torch.distributed.init_process_group("gloo")
    train(DataLoader(data, 8, sampler=DistributedSampler(data)), nn.parallel.DistributedDataParallel(Net()))


# Only running the pass again without some rows can tell these.


def model_that_reorders_its_rows():
    class Rolling(Net):
        def forward(self, x):
            return super().forward(x.roll(3, 0)).roll(-3, 0)

    train(shuffled(dataset()), Rolling())


def real_image_beside_a_gans_noise():
    train_as_a_critic(dataset(), torch.rand(16, 4))


def origin_that_has_no_rows():
    def compute(model, x, y):
        return F.cross_entropy(model(x), y) + (x.sum((1, 2, 3)) - 1 + model.fc.bias[0]).min().log()

    images, labels = digits()
    images[53] = 1e-30
    train(shuffled(TensorDataset(images, labels)), compute=compute)


# The example's index cannot be known in these.


def no_loader():
    images, labels = digits()
    train(zip(images.split(16), labels.split(16), strict=True))


def stream():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(images.flip(0), labels.flip(0), strict=True)

    images, labels = digits()
    train(DataLoader(Stream(), 16))


def workers_in_any_order():
    train(DataLoader(dataset(), 16, num_workers=2, in_order=False))


def two_loaders_joined():
    images, labels = digits()
    first = DataLoader(TensorDataset(images[:48], labels[:48]), 8)
    second = DataLoader(TensorDataset(images[48:], labels[48:]), 8)
    train((torch.cat([a[0], b[0]]), torch.cat([a[1], b[1]])) for a, b in zip(first, second, strict=True))


def two_loaders_side_by_side():
    images, labels = digits()
    pairs = zip(DataLoader(TensorDataset(images[:48], labels[:48]), 16), DataLoader(images[48:], 16), strict=True)
    batches = ((x, y, other * torch.rand_like(other)) for (x, y), other in pairs)
    train(batches, compute=lambda model, x, y, other: F.cross_entropy(model(x), y) + model(other).mean())


def blank_noise_of_a_gan():
    data = dataset(has_blank=False)
    noise = torch.rand(16, 4)
    noise[3] = 0
    train_as_a_critic(data, noise)


def mixup():
    images, labels = digits()
    images[53] = torch.nan
    batches = (((x + x.roll(1, 0)) / 2, y, y.roll(1)) for x, y in shuffled(TensorDataset(images, labels)))
    train(batches, compute=lambda model, x, y, z: F.cross_entropy(out := model(x), y) + F.cross_entropy(out, z))


def mixup_under_the_same_labels():
    def mix(x, y):
        return x * x.roll(1, 0), y

    train_changing(mix)


def numpy_that_reorders_and_augments():
    train_changing(
        lambda x, y: (
            torch.from_numpy(x.numpy()[::-1] * torch.rand_like(x).numpy()),
            torch.zeros(len(y), dtype=y.dtype),
        )
    )


def collate_fn_that_sorts_an_augmenting_dataset():
    images, labels = digits()
    train_collating(Augmenting(images, labels * 0), lambda pairs: sorted(pairs, key=lambda pair: float(pair[0].sum())))


# Several examples are bad in these, or none.


def several_examples():
    images, labels = digits(has_blank=False)
    images[50, 0, 0, 0] = images[61, 0, 0] = torch.nan
    train(DataLoader(TensorDataset(images, labels), 16))


def harmless_examples_beside_it():
    images, _ = digits(has_blank=False)
    targets = torch.rand(96, 10)
    targets[[50, 53, 61], 0] = targets[53, 1] = torch.nan
    train(DataLoader(TensorDataset(images, targets), 16), compute=lambda model, x, z: (model(x) - z)[:, 1:].mean())


def bad_code():
    train(shuffled(dataset()), compute=lambda model, x, y: (model(x) - 99).log().mean())


def bad_optimizer():
    train(DataLoader(dataset(), 16), make_optimizer=lambda model: torch.optim.SGD(model.parameters(), torch.inf))


if __name__ == "__main__":
    run_case(globals())
