"""This is all that a healthy step pays for: one read of its losses and of a sum over its gradients."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import private
from ..values import floats_of, is_readable

_SMALL = 4096  # On a CPU, joining tensors up to this size is quicker than summing each.


class Sums(NamedTuple):
    """A sum is non-finite if an element is, but finite elements can overflow it too."""

    loss: float | None  # This is the mean of the losses.
    squares: float
    others: float

    @property
    def are_finite(self) -> bool:
        return math.isfinite((self.loss or 0) + self.squares)


def read_sums(losses: Sequence[Any], tensors: Sequence[Any], others: Sequence[Any] = ()) -> Sums:
    """Gives the sum of the squares of `tensors`, and the plain sum of `others`, which all have one shape."""
    with private.unobserved(), torch.no_grad():
        parts = [each.mean() if each.dim() else each for each in map(floats_of, losses) if each is not None]
        first_square = len(parts)
        parts += _squares(tensors)
        first_other = len(parts)
        for device in {each.device for each in others}:
            parts.append(torch.stack([each for each in others if each.device == device]).sum())
        if len({(each.device, each.dtype) for each in parts}) > 1:
            device = next((each.device for each in parts if not each.is_cpu), "cpu")
            parts = [each.to(device, torch.float32) for each in parts]
        values = torch.stack(parts).tolist() if parts else []
    loss = sum(values[:first_square]) / first_square if first_square else None
    return Sums(loss, sum(values[first_square:first_other]), sum(values[first_other:]))


def _squares(tensors: Sequence[Any]) -> list[Any]:
    small: list[Any] = []
    large: list[Any] = []
    groups: dict[tuple[Any, Any], list[Any]] = {}
    tensor_class, float32, strided = torch.Tensor, torch.float32, torch.strided
    for each in tensors:
        if type(each) is tensor_class and each.is_cpu and each.dtype is float32 and each.layout is strided:
            (small if each.numel() <= _SMALL else large).append(each)
        elif type(each) is tensor_class and each.is_cuda and each.is_floating_point() and each.layout is strided:
            groups.setdefault((each.device, each.dtype), []).append(each)
        elif is_readable(each) and (floats := floats_of(private.local_shard(each))) is not None:
            groups.setdefault((floats.device, floats.dtype), []).append(floats)
    totals = []
    for each in [*large, private.flatten_together(small)] if small else large:
        flat = each.view(-1) if each.is_contiguous() else None
        totals.append(each.norm().square() if flat is None else flat.dot(flat))
    for (_, dtype), group in groups.items():
        norms = private.norms_of(group, 2, float32 if dtype is torch.float16 else None)
        totals.append(torch.stack(norms).float().square().sum())
    return totals
