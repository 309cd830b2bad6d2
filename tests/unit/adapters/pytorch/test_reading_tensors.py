"""The statistics, snapshots and arrays that the adapter takes of a tensor."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tb_debugger_plugin.adapters.pytorch import reductions
from tb_debugger_plugin.adapters.pytorch.values import TorchValue
from tb_debugger_plugin.tensors.summary import summarize


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "bfloat16", "float16", "float8_e5m2", "complex64", "int32", "bool"]
)
def test_statistics_on_the_device_equal_numpys(dtype):
    tensor = torch.tensor([[1.5, -2, 0, 8], [torch.nan, torch.inf, -torch.inf, 0.25]])
    tensor = tensor.nan_to_num(1, 2, 3) if dtype in ("int32", "bool") else tensor
    value = TorchValue(tensor.to(getattr(torch, dtype)).T)
    assert value.numpy().dtype.name == dtype
    device, host = reductions.summary_of(value.raw), summarize(value.numpy())
    for field in host.__struct_fields__:
        assert getattr(device, field) == pytest.approx(getattr(host, field), rel=1e-5), field


@settings(max_examples=60)
@given(st.lists(st.integers(1, 7), max_size=4), st.integers(0, 99), st.integers(1, 40), st.booleans())
def test_statistics_taken_in_pieces_equal_those_of_the_whole(shape, seed, piece, is_sparse):
    random = np.random.default_rng(seed)
    special = random.choice([0, np.nan, np.inf, -np.inf, 1e30], shape)
    array = np.where(random.random(shape) < 0.3, special, random.normal(5, 2, shape)).astype("float32").T
    tensor = torch.from_numpy(array)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reductions, "BLOCK", piece)
        got, expected = reductions.summary_of(tensor.to_sparse() if is_sparse else tensor), summarize(array)
        finite = tensor.nan_to_num(1, 2, 3)
        assert reductions.norm_of(finite, finite * 2) == pytest.approx(math.hypot(*finite.flatten().tolist()))
        assert reductions.ends_of(tensor).tolist() == pytest.approx([array.min(), array.max()], nan_ok=True)
    for field in set(expected.__struct_fields__) - ({"bins"} if is_sparse else set()):
        wanted = getattr(expected, field)
        assert getattr(got, field) == (pytest.approx(wanted, rel=1e-9) if type(wanted) is float else wanted), field


def test_a_snapshot_of_an_expanded_mask_is_as_small_as_the_mask():
    mask = torch.arange(3.0)[:, None].expand(1 << 20, 3, 1 << 20)
    snapshot = TorchValue(mask).snapshot()
    mask._base.zero_()
    assert snapshot.shape == mask.shape and snapshot.numpy()[5, :, 7].tolist() == [0, 1, 2]


def test_reading_a_tensor_leaves_its_storage_resizable():
    tensor = torch.ones(2)
    assert TorchValue(tensor).numpy().tolist() == [1, 1]
    assert tensor.resize_(100).shape == (100,)
