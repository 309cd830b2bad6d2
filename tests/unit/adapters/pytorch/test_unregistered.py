"""State outside buffers is rolled back and rewound as buffers are, and constants cost a step nothing."""

import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tb_debugger_plugin.adapters.pytorch import memory
from tb_debugger_plugin.adapters.pytorch.buffers import Buffers
from tb_debugger_plugin.adapters.pytorch.unregistered import snapshots


def frozen(*shape):
    return nn.Parameter(torch.zeros(shape), requires_grad=False)


class Means(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_place, self.rebound, self.through_data = torch.zeros(3, 2).clone().unbind()
        self.weight, self.weights_data, self.new_weight = frozen(2), frozen(2), frozen(2)
        self.codebook = nn.Embedding(1, 2).requires_grad_(False)
        self.codebook.weight.zero_()
        self.nested = types.SimpleNamespace(means=[torch.zeros(2)])
        self.pair = torch.zeros(2), torch.zeros(2)
        self.array, self.number, self.from_none, self.from_zero = np.zeros(2), 0.0, None, 0
        self.first, self.has_first = torch.zeros(2), False

    def forward(self, x):
        self.in_place += x
        self.rebound = self.rebound + x
        self.through_data.data.add_(x)
        self.weight += x
        self.weights_data.data = self.weights_data + x
        self.new_weight = nn.Parameter(self.new_weight + x, requires_grad=False)
        self.codebook.weight.data.add_(x)
        self.nested.means[0] = self.nested.means[0] + x
        self.pair = self.pair[0] + x, self.pair[1] - x
        self.array += x.numpy()
        self.number += x[0].item()
        self.from_none = x + (0 if self.from_none is None else self.from_none)
        self.from_zero = self.from_zero + x
        self.made_late = getattr(self, "made_late", 0) + x
        if not self.has_first:
            self.first, self.has_first = x, True

    def state(self):
        tensors = [each for each in vars(self).values() if torch.is_tensor(each)]
        tensors += [*self.parameters(), *self.nested.means, *self.pair]
        return [each.tolist() for each in tensors], [*self.array, self.number]


def follow(model):
    buffers = Buffers(lambda: pytest.fail("there is room"), lambda module: False)
    buffers.add_model(model)
    return buffers


def step(buffers, model, value, is_skipped=False):
    buffers.snapshot()
    model(torch.full((2,), float(value)))
    if is_skipped:
        buffers.roll_back()
    buffers.update_ended()


@pytest.mark.parametrize(("bad", "value"), [(0, "nan"), (1, "nan"), (5, "nan"), (5, 1e9)])
@pytest.mark.parametrize("presumed", [0, 1000])
def test_a_skipped_batch_leaves_no_trace_but_in_finite_plain_numbers(monkeypatch, bad, value, presumed):
    monkeypatch.setattr(snapshots, "_PRESUMED_BYTES", presumed)
    model, plain = Means(), Means()
    buffers = follow(model)
    for number in range(7):
        step(buffers, model, value if number == bad else number, is_skipped=number == bad)
        if number != bad:
            plain(torch.full((2,), float(number)))
    assert model.state()[0] == plain.state()[0]
    assert model.state()[1] == pytest.approx([each + (value != "nan" and value) for each in plain.state()[1]])


def test_a_replay_starts_from_the_steps_state_and_comes_back():
    buffers = follow(model := Means())
    for number in range(4):
        step(buffers, model, number)
    before = model.state()
    buffers.snapshot()
    model(torch.ones(2))
    after = model.state()
    assert [each.copy.tolist() for each in buffers.before_step() if each.tensor is model.weight] == [[6, 6]]
    with buffers.rewound():
        assert model.state() == before
    assert model.state() == after


class Late(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.mean = torch.zeros(size)

    def forward(self, x):
        if not x[0] < 9:
            self.mean.data.add_(x[0])


@pytest.mark.parametrize(("size", "total"), [(2, 9 + 11), (100_000, 11)])
def test_a_mean_that_begins_late_is_restored_exactly_if_small_and_else_to_its_survey(size, total):
    buffers = follow(model := Late(size))
    for value in [*range(10), "nan", 11, "nan"]:
        step(buffers, model, value, is_skipped=value == "nan")
    assert model.mean[0] == total


def test_a_tensor_too_large_for_a_survey_to_copy_is_noticed_by_its_checksum(monkeypatch):
    monkeypatch.setattr(snapshots, "_SURVEYED_BYTES", 0)
    buffers = follow(model := Late(100_000))
    for value in (9, 10, "nan"):
        step(buffers, model, value, is_skipped=value == "nan")
    assert model.mean[0] == 19


def test_an_output_stays_usable_until_the_next_step():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.hidden = super().forward(x + self.hidden.detach())
            self.score = self.hidden.detach().sum()

    model = Keeping(2, 2)
    model.hidden, model.score = torch.zeros(2), None
    step(buffers := follow(model), model, "nan", is_skipped=True)
    model.hidden.sum().backward()
    assert model.score.isnan()
    step(buffers, model, 1)
    assert model.score.isfinite()


def test_a_frozen_model_and_a_teacher_are_copied_only_by_surveys(monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).requires_grad_(False)
    buffers, copy, copied_at = follow(model), memory.copy_anywhere, set()
    monkeypatch.setattr(memory, "copy_anywhere", lambda tensor: copied_at.add(number) or copy(tensor))
    monkeypatch.setattr(snapshots.private, "copy_each", lambda *_: copied_at.add(number))
    for number in range(1, 20):
        step(buffers, model, number)
        model[1].weight.mul_(0.9)
    assert copied_at == {1, 2, 4, 8, 16}


def test_no_model_is_kept_alive():
    step(buffers := follow(model := Means()), model, "nan", is_skipped=True)
    references = [weakref.ref(each) for each in (model, model.weight, model.codebook)]
    del model
    assert buffers and not any(each() is not None for each in references)
