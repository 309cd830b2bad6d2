"""A cache of keys and values as a call found it, noted without keeping its tensors alive.

A call replaces each of those with a longer one, and two sets might not fit. The start of the new one stands for it.
Or it writes into free slots of a fixed one, and then zeros stand for the NaNs that it has left there.
"""

import copy
from typing import Any

import torch
from msgspec import Struct

from ...common.identity import Reference
from .. import private
from ..values import flaws_of

_DEEPEST = 6


class _Tensor(Struct, eq=False):
    tensor: Reference
    shape: tuple[int, ...]
    version: int
    count: Any  # A copy of it, if it is a single number, which the call may add to in place.


class EarlierCache(Struct, eq=False):
    """A cache or a part of one, with what each of its attributes or items was."""

    original: Any
    parts: dict[Any, Any]

    def rebuilt(self, now: Any = None) -> Any:
        """Return a copy as it was. `now` is what has taken its place, if it is a tuple."""
        kind, present = type(self.original), _parts_of(now if type(self.original) is tuple else self.original)
        parts = {key: _rebuilt(part, present.get(key)) for key, part in self.parts.items()}
        if kind in (list, tuple, dict):
            return parts if kind is dict else kind(parts.values())
        rebuilt = copy.copy(self.original)
        rebuilt.__dict__ = parts
        return rebuilt


def is_cache(item: object, or_else: str = "Cache") -> bool:
    """Return whether its class is named as a cache's is, or with another word for a part of one."""
    name = type(item).__name__
    return ("Cache" in name or or_else in name) and hasattr(item, "__dict__") and not isinstance(item, torch.nn.Module)


def noted(item: Any, depth: int = 0) -> Any:
    if isinstance(item, torch.Tensor):
        count = item.clone() if item.numel() == 1 else None
        return _Tensor(Reference(item), tuple(item.shape), private.version(item), count)
    if depth > _DEEPEST or not (type(item) in (list, tuple, dict) or is_cache(item, "Layer")):
        return item
    parts = {key: noted(each, depth + 1) for key, each in _parts_of(item).items()}
    return EarlierCache(() if type(item) is tuple else item, parts)


def _parts_of(item: Any) -> dict[Any, Any]:
    if type(item) in (list, tuple):
        return dict(enumerate(item))
    return item if type(item) is dict else getattr(item, "__dict__", {})


def _rebuilt(part: Any, now: Any) -> Any:
    if isinstance(part, EarlierCache):
        return part.rebuilt(now)
    if not isinstance(part, _Tensor):
        return part
    if part.count is not None:
        return part.count.clone()
    if (tensor := part.tensor()) is not None:
        was_written = tensor.is_inference() or private.version(tensor) != part.version
        return tensor.nan_to_num(0, 0, 0) if was_written and flaws_of(tensor) else tensor
    if not isinstance(now, torch.Tensor):
        return now
    return now[tuple(map(slice, part.shape))] if now.ndim == len(part.shape) else now.new_empty(part.shape)
