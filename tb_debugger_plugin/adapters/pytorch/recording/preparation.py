"""Notes of the ops that prepare a loader's batch for the model. They keep no data alive, only small indices."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...common.identity import Reference
from .. import private

_KEPT_ELEMENTS = 4096


class _Identity(Reference):
    """The one reference by which all notes know a tensor, whose id another may have once it is gone."""

    __slots__ = ()


class Noted(NamedTuple):
    """A tensor as an op left it."""

    reference: Reference
    version: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    kept: Any  # An index or a mask says where rows go, so its values matter.


class PreparingOp(NamedTuple):
    """An op that ran outside the recording. `Noted` stands for each tensor, also within lists and tuples."""

    name: str
    function: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any
    targets: list[Noted]  # It has changed these in place.


def noted(item: Any) -> Any:
    return mapped(item, torch.Tensor, _noted)


def mapped(item: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, list | tuple) and not isinstance(item, torch.Size) and len(item) <= _KEPT_ELEMENTS:
        parts = [mapped(each, kind, change) for each in item]
        return parts if isinstance(item, list) else tuple(parts)
    return item


def _noted(tensor: Any) -> Noted | None:
    if not (private.is_tensor(tensor) and private.is_dense(tensor)):
        return None
    kept = tensor if not tensor.dtype.is_floating_point and tensor.numel() <= _KEPT_ELEMENTS else None
    known = [each for each in weakref.getweakrefs(tensor) if type(each) is _Identity]
    reference = known[0] if known else _Identity(tensor)
    return Noted(reference, private.version(tensor), tensor.shape, tensor.dtype, tensor.device, kept)
