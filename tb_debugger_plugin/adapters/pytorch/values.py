"""Reading and writing tensors. Reductions run on the tensor's device."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from ...agent.values import Flaws, Value, stride
from ...tensors.dtypes import Array, dtype_named
from ...tensors.summary import Summary
from . import memory, private, reductions

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_DEEPEST = 6


def unobserved(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(method)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with private.unobserved():
            return method(*args, **kwargs)

    return wrapper


def is_readable(tensor: Any) -> bool:
    """Return whether it has numbers here: not meta, lazy, nested, batched, freed by FSDP or an opaque subclass."""
    if type(tensor) is torch.Tensor and tensor.dtype is torch.float32 and tensor.layout is torch.strided:  # Most are.
        return not (tensor.is_meta or tensor.is_nested) and _has_memory(tensor)
    if not private.is_tensor(tensor):
        return False
    tensor = private.local_shard(tensor)
    if private.has_own_dispatch(type(tensor)) or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    if tensor.is_nested or tensor.is_mkldnn or not _is_known(tensor.dtype):
        return False
    return tensor.layout != torch.strided or _has_memory(tensor)


def flaws_of(tensor: Any) -> Flaws:
    """Return the NaNs and Infs of a tensor. None, or a tensor that cannot be read, has none."""
    return TorchValue(tensor).flaws() if is_readable(tensor) else Flaws()


def tensors_in(item: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the tensors in nested tuples, lists, dicts and dataclasses, always in the same order.

    Healthy steps call it, so unlike `containers.leaves` it names nothing, and runs no code of another mapping.
    """
    if private.is_tensor(item):
        yield item
    elif isinstance(item, list | tuple | dict) and depth < _DEEPEST:
        for each in item.values() if isinstance(item, dict) else item:
            if type(each) not in (int, float, bool, str):
                yield from tensors_in(each, depth + 1)
    elif (fields := getattr(type(item), "__dataclass_fields__", None)) or type(item) is SimpleNamespace:
        parts = vars(item) if hasattr(item, "__dict__") else {name: getattr(item, name, None) for name in fields or ()}
        yield from tensors_in(parts, depth + 1)


def _has_memory(tensor: Any) -> bool:
    return private.has_numbers(tensor) and bool(tensor.untyped_storage().nbytes() or not tensor.numel())


@functools.cache
def _is_known(dtype: Any) -> bool:
    try:
        dtype_named(str(dtype).removeprefix("torch.").removeprefix("q"))
    except ValueError:
        return False
    return True


@unobserved
def peek(item: Any) -> Value | str | None:
    """Read a variable, and call no method of a subclass that is not PyTorch's own."""
    if not issubclass(kind := type(item), torch.Tensor):
        return None
    if private.has_own_dispatch(kind) and not kind.__module__.startswith("torch."):
        return "a subclass that keeps its numbers elsewhere"
    tensor = item if private.has_own_dispatch(kind) else torch.Tensor.detach(private.out_of_transforms(item))
    if is_readable(tensor):
        return TorchValue(tensor)
    shape = "nested" if tensor.is_nested else list(tensor.shape)
    return f"{str(tensor.dtype).removeprefix('torch.')} {shape}, with no numbers to read"


def storage_of(tensor: Any) -> int | None:
    """Return the same number for a dense tensor and its views. Of a sharded tensor, it goes by the local shard."""
    shard = private.local_shard(tensor)
    return private.storage_key(shard) if is_readable(shard) and private.is_dense(shard) else None


class TorchValue(Value):
    """The `Value` of a PyTorch tensor, whose memory it shares."""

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
    def strides(self) -> tuple[int, ...]:
        return tuple(self.raw.stride()) if self.raw.layout is torch.strided else ()

    @property
    def nbytes(self) -> int:
        return int(self.raw.numel() * self.raw.element_size())

    @property
    def is_on_device(self) -> bool:
        return not memory.is_on_host(self.raw)

    def numbers(self) -> Any:
        return self.raw if self.raw.layout == torch.strided else self.raw.to_dense()

    @unobserved
    def numpy(self) -> Array:
        tensor = self.raw.cpu()
        tensor = (tensor if tensor.layout == torch.strided else tensor.to_dense()).resolve_conj().resolve_neg()
        if tensor.is_quantized:
            return np.asarray(tensor.int_repr().numpy())
        dtype = dtype_named(self.dtype)
        if dtype.isbuiltin != 1:
            tensor = tensor.view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
        # `.numpy()` would forbid resizing the storage from then on, which FSDP and `out=` arguments need.
        return np.from_dlpack(tensor).view(dtype)

    def pieces(self) -> Iterator[Any]:
        return (piece.float() for piece in reductions.pieces(self.numbers()))

    share_of_silent_units = unobserved(Value.share_of_silent_units)
    share_outside = unobserved(Value.share_outside)

    @unobserved
    def snapshot(self) -> Value:
        copy = TorchValue.__new__(TorchValue)  # A clone is detached and plain already.
        raw = self.raw
        if raw.layout is torch.strided and 0 in raw.stride():  # An expanded mask may take far less than its shape says.
            once = tuple(slice(None) if stride else slice(1) for stride in raw.stride())
            copy.raw = memory.copy_anywhere(raw[once]).expand(raw.shape)
        else:
            copy.raw = memory.copy_anywhere(raw)
        return copy

    def set_aside(self, keep: Callable[[Value], Value]) -> Value:
        return keep(self) if self.raw.layout is torch.strided and not self.raw.is_quantized else self.snapshot()

    def borrow(self) -> Value | None:
        can_tell = self.raw.layout is torch.strided and not self.raw.is_inference()
        return _BorrowedValue(self.raw) if can_tell and memory.may_keep(self.raw) else None

    @unobserved
    def equals(self, other: Value) -> bool:
        is_comparable = self.raw.layout == torch.strided and self.raw.dtype != torch.complex32
        return is_comparable and reductions.are_equal(self.raw, other.raw)

    @unobserved
    def element(self, index: int) -> Value:
        return TorchValue(self.numbers()[index])

    @unobserved
    def take(self, index: int, axis: int) -> Value:
        return TorchValue(self.numbers().select(axis, index))

    @unobserved
    def every(self, step: int, axis: int) -> Value:
        return TorchValue(self.numbers()[stride(step, axis)])

    @unobserved
    def flaws(self) -> Flaws:
        ends = reductions.ends_of(self.raw)
        return Flaws() if ends is None else Flaws.between(*ends.tolist())

    @unobserved
    def summary(self) -> Summary | None:
        is_for_numpy = self.raw.is_quantized or not (self.is_on_device or self.raw.layout is not torch.strided)
        return super().summary() if is_for_numpy else reductions.summary_of(self.raw)

    @unobserved
    def norm(self, minus: Value | None = None) -> float:
        is_comparable = minus is not None and (minus.shape, minus.dtype) == (self.shape, self.dtype)
        return reductions.norm_of(self.raw, minus.raw if minus and is_comparable else None)


class _BorrowedValue(TorchValue):
    """A value that shares the program's memory, and the version counter that in-place ops bump."""

    def __init__(self, raw: Any) -> None:
        self.raw, self._version = raw, private.version(raw)

    def is_intact(self) -> bool:
        return private.version(self.raw) == self._version and _has_memory(self.raw)


def tensor_from(array: Array) -> Any:
    """Make a tensor, sharing the memory where it can. It goes through bytes, since PyTorch takes no bfloat16."""
    flat = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    dtype = getattr(torch, array.dtype.name)
    tensor = torch.from_numpy(flat).view(dtype) if array.size else torch.empty(0, dtype=dtype)
    return tensor.reshape(array.shape)


@unobserved
def overwrite(tensor: Any, array: Array) -> None:
    """Set a tensor through `.data`, so that autograd does not refuse a backward pass that is under way."""
    if private.local_shard(tensor) is not tensor or tensor.layout != torch.strided:
        raise ValueError("a sharded or sparse tensor cannot be set")
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8).copy()
    tensor.data.copy_(torch.from_numpy(flat).view(tensor.dtype).reshape(array.shape))
