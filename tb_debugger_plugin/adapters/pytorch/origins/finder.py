"""Run until NaN in PyTorch: looking at the loss, the gradients and the weights, and skipping an update."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....agent.faults.origins import ARMED_LATE, Fault, TracedOp, chain_to, diagnose, next_order, relabel_after
from ....agent.session import Session
from ....agent.stacks import current_stack
from ...identity import IdentityMap
from .. import private
from ..values import TorchValue, floats_of, is_readable
from .provenance import Taints
from .safe_updates import SafeUpdates
from .tracer import Tracer

Named = tuple[str, Any]

_UNTRACED = "Its gradients and settings were ordinary, so its state or the weight was out of range beforehand."


class Guard:
    def __init__(self, session: Session, tracer: Tracer, taints: Taints, weight_names: IdentityMap[str]) -> None:
        self.saw_whole_step = True
        self._weight_names = weight_names
        self._session, self._tracer, self._taints = session, tracer, taints
        self._safe_updates = SafeUpdates()
        self._losses: list[Any] = []
        self._backward_ended = self._weights_checked = 0

    def note_loss(self, loss: Any) -> None:
        value = TorchValue(loss).raw
        self._losses.append(value)
        if self._session.job and self._session.only_checks and loss.grad_fn:
            # A loss can be bad while its gradients are finite, and then the other ranks would update. The factor
            # is exactly 1 for a finite loss, and else a NaN that the all-reduce takes to them all.
            loss.register_hook(lambda gradient: gradient * (value * 0 + 1))

    def note_backward_ended(self) -> None:
        self._backward_ended = next_order()
        self._weights_checked = self._weights_checked or self._backward_ended

    def before_update(self, gradients: Sequence[Named], optimizer: Any = None) -> bool:
        """Returns whether the update is to be skipped."""
        tensors, self._losses = [*(("loss", loss) for loss in self._losses), *gradients], []
        if not self._session.guard:
            return False
        self._tracer.settle()
        if self.check_hand_updates() or not tensors:
            return False
        self._session.checks += 1
        squares = _sum_of_squares(tensors)
        if optimizer is not None:
            self._tracer.is_resting = self._safe_updates.allows(optimizer, squares if gradients else math.nan)
        if math.isfinite(squares) or (bad := _first_bad(tensors)) is None:
            return False
        end = self._explain(bad[1])
        if bad[0] != "loss":
            relabel_after(end, self._backward_ended, "backward")
        fault = self._diagnose(end, bad[0], has_updated=False)
        if self._session.job and _first_bad(gradients) is None:
            fault.forbid_skip()  # The other ranks saw nothing, and would go on without this one.
        skip = self._session.fault(fault)
        with private.unobserved():
            for statistic, earlier in self._tracer.running_statistics.values() if skip else ():
                statistic.data.copy_(earlier)
        return skip

    def check_hand_updates(self) -> bool:
        """Whether the program has spoiled a weight itself, as a hand-written update or a constraint can."""
        if not (self._taints.by_storage and self._weights_checked and self._session.guard):
            return False
        since, self._weights_checked = self._weights_checked, next_order()
        for weight, name in self._weight_names.items():
            end = self._taints.source_of(weight) if weight.requires_grad and is_readable(weight) else None
            if end and end.order > since and chain_to(end)[0].computed and TorchValue(weight).flaws():
                relabel_after(end, since, "optimizer")
                self._session.fault(self._diagnose(end, name, has_updated=True))
                return True
        return False

    def after_update(self, optimizer: Any, weights: Callable[[], list[Named]]) -> None:
        was_traced, self._tracer.is_resting = not self._tracer.is_resting, False
        self._tracer.settle()
        self._weights_checked = next_order()
        if not self._session.guard or (was_traced and not self._taints.by_storage):
            return
        suspects = [each for each in weights() if not was_traced or self._taints.touches([each[1]])]
        if math.isfinite(_sum_of_squares(suspects)) or (bad := _first_bad(suspects)) is None:
            return
        if was_traced or self._taints.source_of(bad[1]):
            end = self._explain(bad[1])
        else:
            name, value = f"{type(optimizer).__name__}.step", TorchValue(bad[1]).snapshot()
            end = TracedOp(name, name, "optimizer", current_stack(), value.flaws(), value, cause=_UNTRACED)
        self._session.fault(self._diagnose(end, bad[0], has_updated=True))

    def _explain(self, tensor: Any) -> TracedOp:
        with private.unobserved():
            return self._taints.explain(private.local_shard(tensor), TorchValue(tensor).flaws(), current_stack())

    def _diagnose(self, end: TracedOp, reached: str, has_updated: bool) -> Fault:
        caveat = "" if self.saw_whole_step else ARMED_LATE
        return diagnose(end, reached, self._session.wired_at, has_updated=has_updated, caveat=caveat)


def _sum_of_squares(tensors: Sequence[Named]) -> float:
    """One read-back per device. It is non-finite if an element is, or if it overflows."""
    sums: dict[Any, list[Any]] = {}
    with private.unobserved():
        for _, tensor in tensors:
            shard = private.local_shard(tensor).detach()
            if is_readable(shard) and (floats := floats_of(shard)) is not None:
                flat = floats.reshape(-1)
                total = flat.dot(flat) if flat.dtype is torch.float32 else flat.norm(dtype=_wide(flat)).square().float()
                sums.setdefault(shard.device, []).append(total)
        return float(sum(torch.stack(each).sum().item() for each in sums.values()))


def _wide(tensor: Any) -> Any:
    return torch.promote_types(tensor.dtype, torch.float32)


def _first_bad(tensors: Sequence[Named]) -> Named | None:
    return next((each for each in tensors if is_readable(each[1]) and TorchValue(each[1]).flaws()), None)
