"""This is the fault policy: what counts as a fault, and what follows from one. Adapters only supply the evidence."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from msgspec import structs

from ...schema.catalog import Line
from ...schema.health import Finding
from ...schema.moment import Moment
from ...schema.origin import Examples
from ...schema.timeline import Mark
from ..contract import Adapter, Batch, Job, Suspect, Trace, Update, Verdict
from ..demand import Demand
from ..error_boundary import ErrorBoundary
from ..health.sampler import HealthSampler
from ..steps import Phase, Steps
from ..timeline import TimelineRecorder, is_known
from ..uplink.publisher import Publisher
from . import deaths, raising, spike_account
from .diagnosis import Fault, diagnose
from .overflows import Overflows
from .spike_rule import Spike
from .spikes import Spikes
from .unused import UnusedValues

_MOST_LOSSES = 4096  # They wait for an update. A program that never makes one has them checked this often.
_RECENT_LOSSES = 8  # These are enough to tell divergence.
_KEPT_BATCH_BYTES = 8 << 20

# It shows the fault to whoever can decide, and says whether they chose to apply the update. It may raise.
Respond = Callable[[Fault], bool]


class Setting(Protocol):
    """The policy needs to know this much about the run."""

    job: Job | None
    wired_at: dict[str, tuple[Line, ...]]
    steps: Steps
    adapters: list[Adapter]
    demand: Demand
    publisher: Publisher
    health: HealthSampler
    timeline: TimelineRecorder


class FaultPolicy:
    """It is asked only while Run until NaN is armed. A bad update is applied only if somebody chooses that."""

    def __init__(
        self,
        setting: Setting,
        error_boundary: ErrorBoundary,
        respond: Respond,
        publish: Callable[[Finding], None],
        spike_sensitivity: float,
    ) -> None:
        self.checks = 0  # This counts how often a loss or gradients have been looked at.
        self.overflows, self.unused = Overflows(), UnusedValues(publish)
        self.spikes = Spikes(spike_sensitivity, publish)
        self._setting, self._error_boundary, self._respond = setting, error_boundary, respond
        self._losses: dict[Adapter, list[Suspect]] = {}
        self.in_a_row = 0  # This many faults have come since the latest healthy update.
        self._first_loss: float | None = None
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
        self._losses, self.spikes.pending = {}, None

    def gradients_dropped(self, adapter: Adapter) -> None:
        self._losses.pop(adapter, None)

    def found_finite(self, update: Update) -> None:
        self.checks += 1
        self.overflows.in_a_row, self.unused.latest = 0, None
        numbers, timeline = (
            (self._setting.steps.moment.step, update.loss, update.norm, update.learning_rate),
            self._setting.timeline,
        )
        timeline.add(numbers)
        self.spikes.add(numbers)
        schedule = self._setting.health.schedule
        if (update.norm or 0) > schedule.norm_to_watch or (update.learning_rate or 0) > schedule.rate_to_watch:
            schedule.hurry(numbers[0] + 1)
        if self._first_loss is None or len(timeline.latest) == 1:
            self._first_loss = loss if is_known(loss := timeline.latest[-1][1]) else None
        if self.unused.waiting:
            self.unused.confirm()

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
            if self.spikes.pending and (update.is_finite or update.gradients or update.rollback):
                return self._check_for_spike(adapter, update)
            return False
        self.checks += bool(suspects)  # New weights that come alone had their gradients counted earlier.
        self.spikes.pending = None
        if bad.kind != "gradient" or update.scale is None:
            return self._handle(adapter, bad, update)
        if self.overflows.note(scale := update.scale()):
            return False
        trace = adapter.find_origin(bad)
        fault = self._diagnose(trace._replace(remark=f"{trace.remark} {self.overflows.describe(scale)}".strip()), bad)
        return not self.overflows.can_be_cured(fault, scale) and self._handle(adapter, bad, update, fault)

    def _check_for_spike(self, adapter: Adapter, update: Update) -> bool:
        setting, (rule, step, loss, norm) = self._setting, self.spikes.take()
        spike = rule.judge(step, loss, norm)
        if spike and setting.health.trains_for_first_time(each.name for each in update.gradients):
            spike = None  # A new task's head has begun, or layers have been unfrozen, so there is no usual level yet.
            setting.health.schedule.hurry(step + 1)
        # An optimizer that follows another on the same gradients comes too late to keep the weights as they were.
        stops = setting.demand.until_spike and setting.steps.phase is not Phase.UPDATED
        own: Verdict = "clean" if spike is None else "loss" if spike.measure == "loss" else "gradient"
        agreed = adapter.agree(own) if stops and setting.job else None
        if stops and (agreed or own) != "clean":
            is_alone = setting.job is not None and agreed is None
            if spike and agreed in (None, own):
                explain = partial(self._explain, adapter, spike, not is_alone)
            else:
                explain = partial(
                    spike_account.from_another_rank, spike, step, setting.job.rank if setting.job else None
                )
            if self._decide(adapter, update, explain, can_drop=True, is_alone=is_alone):
                return True
        elif spike:
            self.spikes.note_applied(spike, step)
            setting.timeline.mark(Mark(step, "finding", spike_account.described(spike)))
        elif stops and setting.demand.samples_health and not setting.health.schedule.is_extra:
            self.spikes.keep_batch(step, adapter.keep_batch(_KEPT_BATCH_BYTES))
        rule.accept(step, loss, norm, spike)
        self.in_a_row = 0
        return False

    def _explain(self, adapter: Adapter, spike: Spike, can_skip: bool) -> Fault:
        setting, replayed = self._setting, adapter.replay_pass(spike.measure)
        batch, describe = replayed.batch, replayed.describe
        if batch:
            replayed = replayed._replace(
                batch=self._completed(batch, None)[0],
                describe=describe and (lambda blame: self._completed(batch, found := describe(blame))[1] or found),
            )
        known = setting.health.history, setting.timeline.recent(), setting.publisher.catalog
        evidence = spike_account.Evidence(
            setting.steps.moment.step, replayed, self.spikes.batch_before(spike.since), *known
        )
        return spike_account.explain(spike, evidence, setting.job.rank if setting.job else None, can_skip)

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
        # With finite gradients the other ranks saw nothing. They apply the same finite update, so this one must too.
        job, can_undo = self._setting.job, update.rollback is not None
        is_alone = job is not None and bad.kind == "loss" and adapter.first_nonfinite(update.gradients) is None

        def explain() -> Fault:
            return fault or self._diagnose(adapter.find_origin(bad), bad, can_undo, is_alone)

        return self._decide(adapter, update, explain, bad.kind != "weight" or can_undo, is_alone)

    def _decide(
        self, adapter: Adapter, update: Update, explain: Callable[[], Fault], can_drop: bool, is_alone: bool
    ) -> bool:
        """The update is dropped however this ends: by a command, a signal, an exception or an error of our own."""
        rollback, fault, let_through = update.rollback, None, False
        with self._error_boundary:
            fault = explain()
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
        if self.is_pass_dropped:
            self._setting.health.update_skipped()
            self._setting.timeline.mark(Mark(self._setting.steps.moment.step, "skip", "The update was skipped"))
        return self.is_pass_dropped

    def _diagnose(self, trace: Trace, bad: Suspect, can_undo: bool = False, is_alone: bool = False) -> Fault:
        latest = [each[1] for each in self._setting.timeline.latest[-_RECENT_LOSSES:]]
        job, losses = self._setting.job, [each for each in (self._first_loss, *latest) if is_known(each)]
        rank, wired_at = job.rank if job else None, self._setting.wired_at
        if trace.batch:
            batch, examples = self._completed(trace.batch, trace.examples)
            trace = trace._replace(batch=batch, examples=examples)
        return diagnose(trace, bad, wired_at, losses, rank=rank, can_undo=can_undo, is_alone=is_alone)

    def _completed(self, batch: Batch, examples: Examples | None) -> tuple[Batch, Examples | None]:
        for adapter in self._setting.adapters:
            batch, examples = adapter.complete(batch, examples)
        return batch, examples
