"""Run until NaN in PyTorch: looking at the loss, the gradients and the weights, and skipping an update."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...client.origins import ARMED_LATE, diagnose, next_order, relabel_after_backward
from ...client.session import Session
from ...client.stacks import current_stack
from . import private
from .taints import Taints
from .tracer import Tracer
from .values import TorchValue, floats_of, is_readable


class Guard:
    def __init__(self, session: Session, tracer: Tracer, taints: Taints) -> None:
        self.saw_whole_step = True
        self._session, self._tracer, self._taints = session, tracer, taints
        self._losses: list[Any] = []
        self._backward_ended = 0

    def note_loss(self, loss: Any) -> None:
        value = TorchValue(loss).raw
        self._losses.append(value)
        if self._session.job and self._session.only_checks and loss.grad_fn:
            # A loss can be bad while its gradients are finite, and then the other ranks would update. The factor
            # is exactly 1 for a finite loss, and else a NaN that the all-reduce takes to them all.
            loss.register_hook(lambda gradient: gradient * (value * 0 + 1))

    def note_backward_ended(self) -> None:
        self._backward_ended = next_order()

    def before_update(self, gradients: Iterable[tuple[str, Any]]) -> bool:
        """Returns whether the update is to be skipped."""
        losses, self._losses = self._losses, []
        tensors = [*(("loss", loss) for loss in losses), *gradients]
        if not (self._session.guard and tensors):
            return False
        skip = self._check(tensors, weights_changed=False)
        if skip:
            with private.unobserved():
                for statistic, earlier in self._tracer.running_statistics.values():
                    statistic.data.copy_(earlier)
        return skip

    def after_update(self, weights: Callable[[], list[tuple[str, Any]]]) -> None:
        self._tracer.settle()
        if self._session.guard and self._taints.by_storage:
            suspects = [(name, weight) for name, weight in weights() if self._taints.touches([weight])]
            self._check(suspects, weights_changed=True)

    def _check(self, tensors: list[tuple[str, Any]], weights_changed: bool) -> bool:
        self._session.checks += bool(tensors)
        self._tracer.settle()
        with private.unobserved():
            name, tensor = _first_nonfinite(tensors)
            if tensor is None:
                return False
            end = self._taints.explain(tensor, TorchValue(tensor).flaws(), current_stack())
            if name != "loss" and not weights_changed:
                relabel_after_backward(end, self._backward_ended)
            fault = diagnose(end, name, has_updated=weights_changed, caveat="" if self.saw_whole_step else ARMED_LATE)
            if self._session.job and _first_nonfinite([each for each in tensors if each[0] != "loss"])[1] is None:
                fault.forbid_skip()  # The other ranks saw nothing, and would go on without this one.
        return self._session.fault(fault)


def _first_nonfinite(tensors: list[tuple[str, Any]]) -> tuple[str, Any]:
    """One read-back per device."""
    named = [(name, private.local_shard(tensor)) for name, tensor in tensors if is_readable(tensor)]
    sums: dict[Any, list[Any]] = {}
    with torch.no_grad():
        for _, tensor in named:
            if (floats := floats_of(tensor)) is not None:
                sums.setdefault(tensor.device, []).append(floats.sum(dtype=torch.float32))
        if all(math.isfinite(torch.stack(each).sum().item()) for each in sums.values()):
            return "", None
    return next(((name, tensor) for name, tensor in named if TorchValue(tensor).flaws()), ("", None))
