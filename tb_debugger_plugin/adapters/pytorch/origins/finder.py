"""This looks at PyTorch's losses, gradients and weights for the fault policy, and follows a bad one back."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ....agent.contract import Suspect, Trace
from ....agent.faults.origins import ARMED_LATE, TracedOp, chain_to, next_order, relabel_after
from ....agent.stacks import current_stack
from ...identity import IdentityMap
from .. import private
from ..values import TorchValue, floats_of, is_readable
from .provenance import Provenance
from .safe_updates import SafeUpdates
from .tracer import Tracer

_UNTRACED = "Its gradients and settings were ordinary, so its state or the weight was out of range beforehand."


class OriginFinder:
    """It reads origins off what the tracer has recorded, and lets the tracer rest during a harmless update."""

    def __init__(self, tracer: Tracer, provenance: Provenance, weight_names: IdentityMap[str]) -> None:
        self.saw_whole_step = True
        self._tracer, self._provenance, self._weight_names = tracer, provenance, weight_names
        self._safe_updates = SafeUpdates()
        self._squares = math.nan  # This is the sum that the latest check read.
        self._untraced_update: str | None = None
        # Ops are numbered in the order they ran. These numbers tell a program's ops on gradients and on weights.
        self._backward_ended = self._weights_checked = 0
        self._written_since: int | None = None

    def backward_ended(self) -> None:
        self._backward_ended = next_order()
        self._weights_checked = self._weights_checked or self._backward_ended

    def first_nonfinite(self, suspects: Sequence[Suspect]) -> Suspect | None:
        self._tracer.settle()
        self._squares = _sum_of_squares(suspects)
        if math.isfinite(self._squares):
            return None
        return next((each for each in suspects if is_readable(each.tensor) and TorchValue(each.tensor).flaws()), None)

    def update_begins(self, optimizer: Any, were_gradients_checked: bool) -> None:
        squares, self._squares = self._squares if were_gradients_checked else math.nan, math.nan
        self._tracer.is_resting = self._safe_updates.allows(optimizer, squares)

    def updated_weights(self, optimizer: Any, weights: Sequence[Suspect]) -> list[Suspect]:
        """Of a traced update, only the weights that were handed something non-finite need a look."""
        tracer = self._tracer
        was_traced, tracer.is_resting = not tracer.is_resting, False
        tracer.settle()
        self._weights_checked, self._written_since = next_order(), None
        self._untraced_update = None if was_traced else f"{type(optimizer).__name__}.step"
        if was_traced and not self._provenance.by_storage:
            return []
        return [each for each in weights if not was_traced or self._provenance.touches([each.tensor])]

    def written_weights(self) -> list[Suspect]:
        self._tracer.settle()
        if not (self._provenance.by_storage and self._weights_checked):
            return []
        since = self._written_since = self._weights_checked
        self._weights_checked = next_order()
        suspects = []
        for weight, name in self._weight_names.items():
            end = self._provenance.source_of(weight) if weight.requires_grad and is_readable(weight) else None
            if end and end.order > since and chain_to(end)[0].computed:
                suspects.append(Suspect("weight", name, weight))
        return suspects

    def find_origin(self, bad: Suspect) -> Trace:
        value, name = TorchValue(bad.tensor), self._untraced_update
        if bad.kind == "weight" and name and not self._provenance.source_of(bad.tensor):
            end = TracedOp(name, name, "optimizer", current_stack(), value.flaws(), value.snapshot(), cause=_UNTRACED)
        else:
            with private.unobserved():
                end = self._provenance.explain(private.local_shard(bad.tensor), value.flaws(), current_stack())
        if bad.kind == "gradient":
            relabel_after(end, self._backward_ended, "backward")
        elif bad.kind == "weight" and self._written_since is not None:
            relabel_after(end, self._written_since, "optimizer")
        return Trace(end, "" if self.saw_whole_step else ARMED_LATE)


def _sum_of_squares(suspects: Sequence[Suspect]) -> float:
    """It reads once from each device. The sum is non-finite if an element is, or if it overflows."""
    sums: dict[Any, list[Any]] = {}
    with private.unobserved():
        for suspect in suspects:
            shard = private.local_shard(suspect.tensor).detach()
            if is_readable(shard) and (floats := floats_of(shard)) is not None:
                flat = floats.reshape(-1)
                total = flat.dot(flat) if flat.dtype is torch.float32 else flat.norm(dtype=_wide(flat)).square().float()
                sums.setdefault(shard.device, []).append(total)
        return float(sum(torch.stack(each).sum().item() for each in sums.values()))


def _wide(tensor: Any) -> Any:
    return torch.promote_types(tensor.dtype, torch.float32)
