"""This is all that a healthy step pays for: one read of its losses and of the norm of its gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from msgspec import Struct

from .. import private
from ..reductions import floats_of
from ..values import is_readable

# On a CPU, joining more than a few tensors up to this size is quicker than summing each.
_SMALL, _FEW = 4096, 8


class Readback(Struct):
    """A sum is non-finite if an element is, but finite elements can overflow it too."""

    loss: float | None  # This is the sum of the losses.
    norm: float
    others: float
    norm_besides: float = 0.0
    numbers: Sequence[float] = ()

    @property
    def are_finite(self) -> bool:
        return math.isfinite((self.loss or 0) + self.norm + self.norm_besides)


def read_back(
    losses: Sequence[Any],
    tensors: Sequence[Any],
    others: Sequence[Any] = (),
    besides: Sequence[Any] = (),
    numbers: Sequence[Any] = (),
) -> Readback:
    """Gives the norm of all `tensors` together, and the plain sum of `others`, which all have one shape.

    The tensors `besides` have a norm of their own. `numbers` have one element each, and come back as they are.
    """
    was_recording = torch.is_grad_enabled()
    private.set_grad_enabled(False)
    try:
        with private.no_dispatch_modes():
            parts = [each if each.dtype is torch.float32 and not each.ndim else _mean(each) for each in losses]
            parts += _norms(tensors)
            norms_end = len(parts)
            parts += _norms(besides) if besides else ()
            besides_end = len(parts)
            parts += map(_mean, numbers)
            numbers_end = len(parts)
            for device in {each.device for each in others} if others else ():
                parts.append(torch.stack([each for each in others if each.device == device]).sum())
            values = _read(parts) if parts else []
    finally:
        private.set_grad_enabled(was_recording)
    count = len(losses)
    return Readback(
        sum(values[:count]) if count else None,
        math.hypot(*values[count:norms_end]),
        sum(values[numbers_end:]),
        math.hypot(*values[norms_end:besides_end]),
        values[besides_end:numbers_end],
    )


def _mean(loss: Any) -> Any:
    floats = floats_of(loss)
    return torch.zeros(()) if floats is None else floats.mean().float()


def _read(scalars: list[Any]) -> list[float]:
    """A model may be spread over several devices. Their sums meet on one, so that there is still one read."""
    for each in scalars:
        if not each.is_cpu:
            scalars = [scalar.to(each.device) for scalar in scalars]
            break
    values: list[float] = torch.stack(scalars).tolist()
    return values


def _norms(tensors: Sequence[Any]) -> list[Any]:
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
    large += [private.flatten_together(small)] if len(small) > _FEW else small
    totals = list(private.norms_of(large)) if large else []
    for (_, dtype), group in groups.items():
        norms = private.norms_of(group, 2, float32 if dtype is torch.float16 else None)
        totals.append(torch.stack(norms).float().norm())
    return totals
