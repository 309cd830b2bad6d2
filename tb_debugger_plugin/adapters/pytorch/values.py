"""This reads and writes PyTorch tensors. Reductions run on the tensor's device."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from ...agent.values import Flaws, Value
from ...tensors.dtypes import Array, dtype_named, real
from ...tensors.summary import Summary, sketch, sketch_stride
from . import private

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_REDUCIBLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def _unobserved(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(method)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with private.unobserved():
            return method(*args, **kwargs)

    return wrapper


def is_readable(tensor: Any) -> bool:
    """Not meta, lazy, nested or freed by FSDP, and no subclass that keeps its numbers elsewhere."""
    if type(tensor) is torch.Tensor and tensor.dtype is torch.float32 and tensor.layout is torch.strided:  # Most are.
        return not (tensor.is_meta or tensor.is_nested) and _has_memory(tensor)
    tensor = private.local_shard(tensor)
    if private.has_own_dispatch(type(tensor)) or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    if tensor.is_nested or tensor.is_mkldnn or not _is_known(tensor.dtype):
        return False
    return tensor.layout != torch.strided or _has_memory(tensor)


def _has_memory(tensor: Any) -> bool:
    return bool(tensor.untyped_storage().nbytes() or not tensor.numel())


@functools.cache
def _is_known(dtype: Any) -> bool:
    try:
        dtype_named(str(dtype).removeprefix("torch.").removeprefix("q"))
    except ValueError:
        return False
    return True


def storage_of(tensor: Any) -> int | None:
    """Gives the same number for a dense tensor and its views. Of a sharded tensor, it goes by the local shard."""
    shard = private.local_shard(tensor)
    return private.storage_key(shard) if is_readable(shard) and private.is_dense(shard) else None


def floats_of(tensor: Any) -> Any:
    """The stored numbers in a dtype that reductions take, or None if they cannot be non-finite."""
    if tensor.layout != torch.strided:
        tensor = private.sparse_values(tensor)
    if tensor.dtype in _REDUCIBLE:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() else None


class TorchValue(Value):
    """It is the `Value` of a PyTorch tensor, whose memory it shares."""

    def __init__(self, tensor: Any) -> None:
        """A sharded tensor stands for its local shard: gathering it would be a collective op."""
        with private.unobserved():
            self.raw = private.local_shard(tensor).detach()
            if type(self.raw) is not torch.Tensor:
                self.raw = self.raw.as_subclass(torch.Tensor)

    @property
    def dtype(self) -> str:
        return str(self.raw.dtype).removeprefix("torch.")

    @property
    def nbytes(self) -> int:
        return int(self.raw.numel() * self.raw.element_size())

    def _dense(self) -> Any:
        return self.raw if self.raw.layout == torch.strided else self.raw.to_dense()

    @_unobserved
    def numpy(self) -> Array:
        tensor = self._dense().resolve_conj().resolve_neg().cpu()
        if tensor.is_quantized:
            return np.asarray(tensor.int_repr().numpy())
        dtype = dtype_named(self.dtype)
        if dtype.isbuiltin != 1:
            tensor = tensor.view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
        # `.numpy()` would forbid resizing the storage from then on, which FSDP and `out=` arguments need.
        return np.from_dlpack(tensor).view(dtype)

    def numbers(self) -> Any:
        return super().numbers() if self.raw.is_cpu else self._dense()

    @_unobserved
    def snapshot(self) -> Value:
        copy = TorchValue.__new__(TorchValue)  # A clone is detached and plain already.
        copy.raw = self.raw.clone()
        return copy

    def borrow(self) -> Value | None:
        return None if self.raw.is_inference() or self.raw.layout is not torch.strided else _BorrowedValue(self.raw)

    @_unobserved
    def equals(self, other: Value) -> bool:
        is_comparable = self.raw.layout == torch.strided and self.raw.dtype != torch.complex32
        return is_comparable and bool(torch.equal(self.raw, other.raw))

    @_unobserved
    def element(self, index: int) -> Value:
        return TorchValue(self._dense()[index])

    @_unobserved
    def flaws(self) -> Flaws:
        floats = floats_of(self.raw)
        if floats is None or not floats.numel():
            return Flaws()
        return Flaws.between(*torch.stack(torch.aminmax(floats)).tolist())

    def summary(self) -> Summary | None:
        return super().summary() if self.raw.is_cpu or not self.raw.numel() else self.summary_on_device()

    @_unobserved
    def summary_on_device(self) -> Summary:
        x = self._dense().flatten()
        x = x.abs() if x.is_complex() else x if x.dtype == torch.float64 else x.float()
        finite = x.isfinite()
        kept, count = x.where(finite, 0), finite.sum()
        mean = (kept / count).sum()
        counts = [x.isnan(), x.isneginf(), kept < 0, x == 0, kept > 0, x.isposinf()]
        ends = [x.where(finite, torch.inf).min(), x.where(finite, -torch.inf).max()]
        variance = ((kept - mean).where(finite, 0).square() / count).sum()
        nan, neg_inf, negative, zero, positive, pos_inf = torch.stack([each.sum() for each in counts]).tolist()
        if not negative + zero + positive:
            return Summary(x.numel(), nan, neg_inf, pos_inf=pos_inf)
        floats = torch.cat([torch.stack([*ends, mean, variance]), x[:: sketch_stride(x.numel())]]).cpu().numpy()
        low, high, centre, spread = floats[:4].tolist()
        bins = sketch(real(floats[4:]), low, high)
        return Summary(x.numel(), nan, neg_inf, negative, zero, positive, pos_inf, low, high, centre, spread, bins)

    @_unobserved
    def norm(self, minus: Value | None = None) -> float:
        tensor = self.raw if minus is None else self.raw - minus.raw
        floats = floats_of(tensor.coalesce() if tensor.is_sparse else tensor)
        # In float32 the squares of a vanishing or an exploding gradient would not be representable.
        wide = torch.float32 if tensor.is_mps else torch.float64
        return 0.0 if floats is None else float(torch.linalg.vector_norm(floats, dtype=wide))


class _BorrowedValue(TorchValue):
    """It shares the program's memory, and the version counter that in-place ops bump."""

    def __init__(self, raw: Any) -> None:
        self.raw, self._version = raw, private.version(raw)

    def is_intact(self) -> bool:
        return private.version(self.raw) == self._version and _has_memory(self.raw)


@_unobserved
def overwrite(tensor: Any, array: Array) -> None:
    """Through `.data`, so that autograd does not refuse a backward pass that is under way."""
    if private.local_shard(tensor) is not tensor or tensor.layout != torch.strided:
        raise ValueError("a sharded or sparse tensor cannot be set")
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8).copy()
    tensor.data.copy_(torch.from_numpy(flat).view(tensor.dtype).reshape(array.shape))
