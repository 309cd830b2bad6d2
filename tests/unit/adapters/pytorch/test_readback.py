"""The one read of a healthy step gives the norm of all its gradients."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tb_debugger_plugin.adapters.pytorch.checks.readback import read_back

shapes = st.lists(st.sampled_from([(), (0,), (3,), (3, 3), (70, 70)]), min_size=1, max_size=12)


def gradients(shapes):
    """Every fourth has another dtype, and every other one is transposed."""
    generator = torch.Generator().manual_seed(0)
    made = [torch.randn(shape, generator=generator) for shape in shapes]
    return [each.double() if at % 4 == 3 else each.t() if at % 2 else each for at, each in enumerate(made)]


@settings(max_examples=60)
@given(shapes, shapes)
def test_each_group_has_its_own_norm(own, besides):
    own, besides = gradients(own), gradients(besides)
    losses, rate = [torch.tensor(2.0), torch.tensor([1.0, 3.0])], torch.tensor(0.5)
    read = read_back(losses, own, besides=besides, numbers=[rate])
    norms = [math.sqrt(sum(each.double().square().sum() for each in group)) for group in (own, besides)]
    assert [read.norm, read.norm_besides] == pytest.approx(norms, rel=1e-5)
    assert (read.are_finite, read.loss, read.numbers) == (True, 4, [0.5])


@settings(max_examples=60)
@given(shapes, st.integers(0, 11), st.sampled_from([math.nan, math.inf, -math.inf]))
def test_one_bad_element_is_seen_in_any_gradient(shapes, place, value):
    tensors = gradients(shapes)
    spoiled = tensors[place % len(tensors)]
    if spoiled.numel():
        spoiled[(-1,) * spoiled.ndim] = value
    assert read_back((), tensors).are_finite == (not spoiled.numel())
