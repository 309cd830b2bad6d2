"""This is the fault policy: what counts as a fault, and what follows from one. Adapters only supply the evidence."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeGuard

from msgspec import structs

from ...schema.catalog import Line
from ...schema.health import Finding
from ...schema.moment import Moment
from ...schema.origin import RecentStep
from ..contract import Adapter, Job, Suspect, Trace, Update
from ..error_boundary import ErrorBoundary
from ..steps import Steps
from . import deaths, raising
from .diagnosis import Fault, diagnose
from .overflows import Overflows
from .unused import UnusedValues

_MOST_LOSSES = 4096  # They wait for an update. A program that never makes one has them checked this often.
_RECENT_LOSSES = 8  # These are enough to tell divergence.
_RECENT_STEPS = 100

# It shows the fault to whoever can decide, and says whether they chose to apply the update. It may raise.
Respond = Callable[[Fault], bool]
_Numbers = tuple[int, float | None, float | None, float | None]  # These are the fields of a `RecentStep`.


class Setting(Protocol):
    """The policy needs to know this much about the run."""

    job: Job | None
    wired_at: dict[str, tuple[Line, ...]]
    steps: Steps
    adapters: list[Adapter]


class FaultPolicy:
    """It is asked only while Run until NaN is armed. A bad update is applied only if somebody chooses that."""

    def __init__(
        self, setting: Setting, error_boundary: ErrorBoundary, respond: Respond, publish: Callable[[Finding], None]
    ) -> None:
        self.checks = 0  # This counts how often a loss or gradients have been looked at.
        self.overflows, self.unused = Overflows(), UnusedValues(publish)
        self._setting, self._error_boundary, self._respond = setting, error_boundary, respond
        self._losses: dict[Adapter, list[Suspect]] = {}
        self.in_a_row = 0  # This many faults have come since the latest healthy update.
        self._first_loss: float | None = None
        self._recent: deque[_Numbers] = deque(maxlen=_RECENT_STEPS)
        self.is_pass_dropped = False  # The latest pass's update was skipped. The next pass clears this.

    def loss_computed(self, adapter: Adapter, loss: Any) -> None:
        losses = self._losses.setdefault(adapter, [])
        losses.append(Suspect("loss", "loss", loss))
        if len(losses) >= _MOST_LOSSES:
            self.check(adapter, Update())

    def model_called(self, adapters: Sequence[Adapter]) -> None:
        for adapter in adapters:
            if suspects := adapter.written_weights():
                self._check_written(adapter, suspects)
        # A value that no backward pass has taken up by now belongs to a batch that is over.
        if self.unused.waiting and not self._losses:
            self.unused.confirm()

    def disarm(self) -> None:
        self._losses = {}

    def gradients_dropped(self, adapter: Adapter) -> None:
        self._losses.pop(adapter, None)

    def found_finite(self, update: Update) -> None:
        self.checks += 1
        self.overflows.in_a_row, self.unused.latest, self.in_a_row = 0, None, 0
        recent, step = self._recent, self._setting.steps.moment.step
        if recent and recent[-1][0] == step:
            recent.append(_joined(recent.pop(), update))
        else:
            recent.append((step, update.loss, update.norm, update.learning_rate))
        if self._first_loss is None or len(recent) == 1:
            self._first_loss = recent[-1][1] if _is_known(recent[-1][1]) else None
        if self.unused.waiting:
            self.unused.confirm()

    def recent(self) -> tuple[RecentStep, ...]:
        return tuple(
            RecentStep(step, *(each if _is_known(each) else None for each in numbers))
            for step, *numbers in self._recent
        )

    def sighted(self, adapter: Adapter, suspect: Suspect, site: Hashable, moment: Moment) -> None:
        self.unused.sighted(site, moment, lambda: self._diagnose(adapter.find_origin(suspect), suspect))

    def check_losses(self) -> None:
        """Looks at the losses that no update has followed. One that the program has seen itself was skipped by it."""
        if self.unused.waiting:
            self._losses = {}
            self.unused.confirm()
        for adapter in list(self._losses):
            self.check(adapter, Update())

    def _check_written(self, adapter: Adapter, suspects: Sequence[Suspect]) -> bool:
        """Says whether the program has spoiled a weight itself, as a hand-written update or a constraint can."""
        if bad := adapter.first_nonfinite(suspects):
            self._handle(adapter, bad, Update())
        return bad is not None

    def check(self, adapter: Adapter, update: Update) -> bool:
        """Says whether the update is to be left unapplied."""
        suspects = [*self._losses.pop(adapter, ()), *update.gradients]
        if self.is_pass_dropped and (update.gradients or update.is_finite) and update.rollback is None:
            return True  # Another optimizer has the rest of the gradients that were just skipped.
        if not update.weights and (written := adapter.written_weights()) and self._check_written(adapter, written):
            return False
        every = [] if update.is_finite else [*suspects, *update.weights]
        bad = adapter.first_nonfinite(every) if every else None
        if bad is None:
            if suspects or update.is_finite:
                self.found_finite(update)
            return False
        self.checks += 1
        if bad.kind != "gradient" or update.scale is None:
            return self._handle(adapter, bad, update)
        if self.overflows.note(scale := update.scale()):
            return False
        trace = adapter.find_origin(bad)
        fault = self._diagnose(trace._replace(remark=f"{trace.remark} {self.overflows.describe(scale)}".strip()), bad)
        return not self.overflows.can_be_cured(fault, scale) and self._handle(adapter, bad, update, fault)

    def program_failed(self, error: BaseException, adapters: Sequence[Adapter]) -> bool:
        """Says whether the program died of a non-finite value, which is a fault whoever raised the error."""
        unused, fault = self.unused, None
        latest: Callable[[], Fault | None] = unused.latest or (lambda: None)
        has_just_seen_one = any(each.moment.batch is None for each in unused.waiting)
        if deaths.is_about_numbers(error):
            fault = latest() if unused.waiting else None
            for adapter in adapters:
                if fault is None and (trace := adapter.trace_failure(error)):
                    fault = self._diagnose(trace, Suspect("value", type(error).__name__, None))
            fault = fault or latest()
        elif has_just_seen_one and deaths.is_giving_up(error):
            fault = latest()
        if fault:
            self._losses = {}
            unused.consumed(fault.origin)
            origin = structs.replace(fault.origin, can_skip=False, ended_in=type(error).__name__)
            self._respond(replace(fault, origin=origin, frames=raising.read(error).frames))
        return fault is not None

    def _handle(self, adapter: Adapter, bad: Suspect, update: Update, fault: Fault | None = None) -> bool:
        """The update is dropped however this ends: by a command, a signal, an exception or an error of our own."""
        job, rollback = self._setting.job, update.rollback
        # With finite gradients the other ranks saw nothing. They apply the same finite update, so this one must too.
        is_alone = job is not None and bad.kind == "loss" and adapter.first_nonfinite(update.gradients) is None
        can_drop, let_through = bad.kind != "weight" or rollback is not None, False
        with self._error_boundary:
            fault = fault or self._diagnose(adapter.find_origin(bad), bad, rollback is not None, is_alone)
            can_drop = not fault.origin.weights_changed
            self.unused.consumed(fault.origin)
        if can_drop and rollback:
            rollback.take_back()
        self.in_a_row += 1
        try:
            with self._error_boundary:
                let_through = fault is not None and self._respond(fault)
        finally:
            if can_drop and rollback:
                rollback.finish(keep_update=let_through or is_alone)
            if can_drop and not let_through:
                with self._error_boundary:
                    adapter.restore()
        self.is_pass_dropped = can_drop and not (let_through or is_alone)
        return self.is_pass_dropped

    def _diagnose(self, trace: Trace, bad: Suspect, can_undo: bool = False, is_alone: bool = False) -> Fault:
        latest = [each[1] for each in self._recent][-_RECENT_LOSSES:]
        job, losses = self._setting.job, [each for each in (self._first_loss, *latest) if _is_known(each)]
        rank, wired_at = job.rank if job else None, self._setting.wired_at
        for adapter in self._setting.adapters:
            if trace.batch:
                batch, examples = adapter.complete(trace.batch, trace.examples)
                trace = trace._replace(batch=batch, examples=examples)
        return diagnose(trace, bad, wired_at, losses, rank=rank, can_undo=can_undo, is_alone=is_alone)


def _is_known(number: float | None) -> TypeGuard[float]:
    return number is not None and math.isfinite(number)


def _joined(earlier: _Numbers, update: Update) -> _Numbers:
    """A step is checked in parts if it has several optimizers, or if each of its passes is a compiled call."""
    step, loss, norm, rate = earlier
    losses, norms = list(filter(_is_known, (loss, update.loss))), list(filter(_is_known, (norm, update.norm)))
    rate = rate if _is_known(rate) else update.learning_rate
    return step, sum(losses) if losses else None, math.hypot(*norms) if norms else None, rate
