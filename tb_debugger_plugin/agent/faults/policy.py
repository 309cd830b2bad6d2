"""This is the fault policy: what counts as a fault, and what follows from one. Adapters only supply the evidence."""

from collections.abc import Callable
from typing import Any, Protocol

from ...schema.catalog import Line
from ..contract import Adapter, Job, Suspect, Update
from ..error_boundary import ErrorBoundary
from .diagnosis import Fault, diagnose

_MOST_LOSSES = 4096  # They wait for an update. A program that never makes one has them checked this often.

# It shows the fault to whoever can decide, and says whether they chose to apply the update. It may raise.
Respond = Callable[[Fault], bool]


class Setting(Protocol):
    """The policy needs to know this much about the run."""

    job: Job | None
    wired_at: dict[str, tuple[Line, ...]]


class FaultPolicy:
    """It is asked only while Run until NaN is armed. A bad update is applied only if somebody chooses that."""

    def __init__(self, setting: Setting, error_boundary: ErrorBoundary, respond: Respond) -> None:
        self.checks = 0  # This counts how often a loss or gradients have been looked at.
        self._setting, self._error_boundary, self._respond = setting, error_boundary, respond
        self._losses: dict[Adapter, list[Suspect]] = {}
        self._is_pass_dropped = False

    def loss_computed(self, adapter: Adapter, loss: Any) -> None:
        losses = self._losses.setdefault(adapter, [])
        losses.append(Suspect("loss", "loss", loss))
        if len(losses) >= _MOST_LOSSES:
            self.check(adapter, Update())

    def pass_began(self) -> None:
        self._is_pass_dropped = False

    def disarm(self) -> None:
        self._losses = {}

    def check_losses(self) -> None:
        """Looks at the losses that no update has followed."""
        for adapter in list(self._losses):
            self.check(adapter, Update())

    def check_written_weights(self, adapter: Adapter) -> bool:
        """Says whether the program has spoiled a weight itself, as a hand-written update or a constraint can."""
        suspects = adapter.written_weights()
        if bad := adapter.first_nonfinite(suspects) if suspects else None:
            self._handle(adapter, bad, Update())
        return bad is not None

    def check(self, adapter: Adapter, update: Update) -> bool:
        """Says whether the update is to be left unapplied."""
        suspects = [*self._losses.pop(adapter, ()), *(() if update.is_loss_scaled else update.gradients)]
        if self._is_pass_dropped and update.gradients and update.rollback is None:
            return True  # Another optimizer has the rest of the gradients that were just skipped.
        if not update.weights and self.check_written_weights(adapter):
            return False
        self.checks += bool(suspects)
        suspects += update.weights
        bad = adapter.first_nonfinite(suspects) if suspects else None
        return bad is not None and self._handle(adapter, bad, update)

    def _handle(self, adapter: Adapter, bad: Suspect, update: Update) -> bool:
        """The update is dropped however this ends: by a command, a signal, an exception or an error of our own."""
        job, rollback = self._setting.job, update.rollback
        # With finite gradients the other ranks saw nothing. They apply the same finite update, so this one must too.
        is_alone = job is not None and bad.kind == "loss" and adapter.first_nonfinite(update.gradients) is None
        can_drop, let_through = bad.kind != "weight" or rollback is not None, False
        fault = None
        with self._error_boundary:
            fault = self._diagnose(adapter, bad, rollback is not None, is_alone)
            can_drop = not fault.origin.weights_changed
        if can_drop and rollback:
            rollback.take_back()
        try:
            with self._error_boundary:
                let_through = fault is not None and self._respond(fault)
        finally:
            if can_drop and rollback:
                rollback.finish(keep_update=let_through or is_alone)
            if can_drop and not let_through:
                with self._error_boundary:
                    adapter.restore()
        self._is_pass_dropped = can_drop and not (let_through or is_alone)
        return self._is_pass_dropped

    def _diagnose(self, adapter: Adapter, bad: Suspect, can_undo: bool, is_alone: bool) -> Fault:
        job, wired_at = self._setting.job, self._setting.wired_at
        rank = job.rank if job else None
        return diagnose(adapter.find_origin(bad), bad, wired_at, rank=rank, can_undo=can_undo, is_alone=is_alone)
