"""The one read from the device that a healthy step pays for: its losses, and the norm of its gradients."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from msgspec import Struct

from .. import memory, private
from ..reductions import floats_of
from ..values import is_readable

# On a CPU, stacking several tensors of one shape up to this size is quicker than summing each.
_SMALL, _FEW = 4096, 2
Many = Sequence[Any]


class Readback(Struct):
    """The sums that were read. One is non-finite if an element is, but finite elements can overflow it too."""

    are_finite: bool  # Of the next three.
    loss: float | None  # The sum of the losses.
    norm: float
    norm_besides: float
    numbers: Sequence[float]
    others: float
    is_state_finite: bool


def read_back(
    losses: Many, tensors: Many, others: Many = (), besides: Many = (), numbers: Many = (), state: Many = ()
) -> Readback:
    """Return the norm of all `tensors` together, and the plain sum of `others`, which all have one shape.

    The tensors `besides` have a norm of their own. `numbers` have one element each, and come back as they are.
    Of the `state` it is only said whether it is finite.
    """
    was_recording = torch.is_grad_enabled()
    private.set_grad_enabled(False)
    try:
        with private.no_dispatch_modes():
            parts = [*map(_mean, losses), *_norms(tensors)]
            norms_end = len(parts)
            parts += _norms(besides) if besides else ()
            besides_end = len(parts)
            parts += map(_mean, numbers)
            numbers_end = len(parts)
            parts += _norms(state) if state else ()
            state_end = len(parts)
            for device in {each.device for each in others} if others else ():
                parts.append(torch.stack([each for each in others if each.device == device]).sum())
            values = to_host(parts)
    finally:
        private.set_grad_enabled(was_recording)
    count = len(losses)
    loss, norm = sum(values[:count]) if count else None, math.hypot(*values[count:norms_end])
    norm_besides = math.hypot(*values[norms_end:besides_end])
    are_finite = math.isfinite((loss or 0) + norm + norm_besides)
    rest = values[besides_end:numbers_end], sum(values[state_end:]), math.isfinite(sum(values[numbers_end:state_end]))
    return Readback(are_finite, loss, norm, norm_besides, *rest)


def to_host(scalars: list[Any]) -> list[float]:
    """Read them. Those of a model that is spread over several devices meet on one, so that there is still one read."""
    on_device = next(itertools.filterfalse(memory.is_on_host, scalars), None)
    if on_device is None:
        return list(map(torch.Tensor.tolist, scalars))
    return list(torch.stack([each.to(on_device.device) for each in scalars]).tolist())


def _mean(loss: Any) -> Any:
    if loss.dtype is torch.float32 and not loss.ndim:
        return loss
    return torch.zeros(()) if (floats := floats_of(loss)) is None else floats.mean().float()


def _norms(tensors: Sequence[Any]) -> list[Any]:
    by_shape: dict[Any, list[Any]] = {}
    groups: dict[tuple[Any, Any], list[Any]] = {}
    tensor_class, float32, strided = torch.Tensor, torch.float32, torch.strided
    for each in tensors:
        if type(each) is tensor_class and each.is_cpu and each.dtype is float32 and each.layout is strided:
            by_shape.setdefault(each.shape, []).append(each)
        elif type(each) is tensor_class and each.is_cuda and each.is_floating_point() and each.layout is strided:
            groups.setdefault((each.device, each.dtype), []).append(each)
        elif is_readable(each) and (floats := floats_of(private.local_shard(each))) is not None:
            groups.setdefault((floats.device, floats.dtype), []).append(floats)
    on_cpu: list[Any] = []
    for shape, alike in by_shape.items():
        on_cpu += [torch.stack(alike)] if len(alike) > _FEW and shape.numel() <= _SMALL else alike
    totals = list(private.norms_of(on_cpu)) if on_cpu else []
    for (_, dtype), group in groups.items():
        norms = private.norms_of(group, 2, float32 if dtype is torch.float16 else None)
        totals.append(torch.stack(norms).float().norm())
    return totals
