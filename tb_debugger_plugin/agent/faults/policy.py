"""The fault policy: what counts as a fault, and what follows from one. Adapters only supply the evidence."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from threading import get_ident
from typing import Any, cast

from msgspec import structs

from ...schema.health import Finding
from ...schema.moment import Moment
from ...schema.timeline import Mark
from .. import contract, log
from ..contract import BadOutput, FrameworkAdapter, HasMutableState, ModelCall, OriginTrace, Suspect, Update
from ..demand_keeper import DemandKeeper
from ..health.sampler import HealthSampler
from ..program import Program
from ..stacks import current_stack
from ..steps import Phase
from ..stops.run_control import RunControl
from ..timeline import is_known
from ..values import State
from . import examples, standing_down
from .diagnosis import Fault, completed, diagnose, of_inference, undiagnosed
from .exceptions import endings, tracebacks
from .nonfinite import intent
from .nonfinite.audit import Spoiled, StateAudit
from .nonfinite.loss_scaling import Overflows
from .nonfinite.origins import tensor_of
from .nonfinite.outputs import Outputs
from .nonfinite.unused import UnusedValues
from .options import FaultOptions
from .response import Responder
from .spikes.detector import SpikeDetector

_MOST_LOSSES = 4096  # They wait for an update. A program that never makes one has them checked this often.
_RECENT_LOSSES = 8  # These are enough to tell divergence.
_UNUSED = "A NaN or Inf came up that is no fault, so nothing stopped. Health has its origin."


class FaultPolicy:
    """The agent's `contract.FaultEvents`. A bad update is applied only if somebody chooses that."""

    def __init__(
        self,
        program: Program,
        demands: DemandKeeper,
        control: RunControl,
        health: HealthSampler,
        settle: Callable[[], None],
    ) -> None:
        self.checks = 0  # How often a loss or gradients have been looked at.
        # Each is told of an update that has passed its check, while its last pass can still be run again.
        self.on_healthy: list[Callable[[FrameworkAdapter, Update], None]] = []
        self.audit = StateAudit(program)
        self.overflows = Overflows()
        self.spikes = SpikeDetector(program, demands, health)
        self.responder = Responder(program, demands, control)
        self._program = program
        self._demands = demands
        self._control = control
        self._health = health
        self._settle = settle
        self._unused = UnusedValues(self._publish)
        self.outputs = Outputs(program, self._unused, lambda: self.checks)
        self._dying_of: BaseException | None = None  # This error about numbers is ending the program.
        self._losses: dict[FrameworkAdapter, list[Suspect]] = {}
        self._in_a_row = 0  # So many faults have come since the latest healthy update.
        self._first_loss: float | None = None
        self._dropped_pass: tuple[int, int] | None = None  # The step and the backward pass whose update was skipped.
        self._applied: tuple[int, Fault] | None = None  # This step's update could not be skipped, in spite of this.

    @contextmanager
    def responding_as(self, options: FaultOptions) -> Iterator[None]:
        """Give a `tbdbg.check` block a responder of its own, and its sensitivity to spikes."""
        outer, outer_sensitivity = self.responder, self.spikes.sensitivity
        self.spikes.set_sensitivity(options.spike_sensitivity if "spike" in options.break_on else outer_sensitivity)
        self.responder = Responder(self._program, self._demands, self._control, prints=False)
        try:
            yield
        finally:
            self.responder = outer
            self.spikes.set_sensitivity(outer_sensitivity)

    def loss_computed(self, adapter: FrameworkAdapter, loss: Any) -> None:
        if self._demands.current.until_nan:
            losses = self._losses.setdefault(adapter, [])
            losses.append(Suspect("loss", "loss", loss))
            if len(losses) >= _MOST_LOSSES:
                self.check(adapter, Update())

    def model_called(self) -> None:
        """Judge what has come since the last update. It counts for the next step, so the last one is ended first."""
        for adapter in self._program.mutable_states:
            if suspects := adapter.written_weights():
                self._settle()
                self._check_written(adapter, suspects)
        # A value that no backward pass has taken up by now belongs to a batch that is over.
        if self._unused.waiting and not self._losses:
            self._settle()
            self._unused.confirm()
        if self.audit.has_new_models:
            self.audit.meet_new_models()

    def step_sampled(self) -> None:
        self.audit.step_sampled()
        self._answer_audit()

    def checkpoint_saved(self) -> None:
        if self._is_auditing() and get_ident() == self._program.training_thread:
            self.audit.checkpoint_saved()
            self._answer_audit()

    def audit_state(self) -> None:
        self.audit.look_at_all()
        self._answer_audit()

    def model_released(self, state: Iterable[State]) -> None:
        if self._is_auditing():
            self.audit.model_released(state)

    def _is_auditing(self) -> bool:
        return self._demands.current.until_nan and not (self.responder.has_exited or self.responder.has_died)

    def _answer_audit(self) -> None:
        for spoiled in self.audit.take():
            self._answer(spoiled)

    def _answer(self, spoiled: Spoiled) -> None:
        """Make a fault of a trained weight that has been spoiled, and a finding of any other tensor."""
        trace = OriginTrace(spoiled.end, examples=examples.unknown("it was found in the weights"))
        fault = self._diagnose(lambda _: trace, Suspect("weight", spoiled.names[0], None))
        if spoiled.is_trained and self._is_auditing():
            self._respond(replace(fault, origin=structs.replace(fault.origin, can_skip=False)))
        else:
            self._program.findings.add(spoiled.finding(fault.origin))
            self._program.findings.flush()

    def gradients_dropped(self, adapter: FrameworkAdapter) -> None:
        self._losses.pop(adapter, None)

    def found_finite(self, update: Update) -> None:
        self.checks += 1
        self._applied = None
        if self.outputs.standing:
            self.outputs.take_back_if_training()
        if self.overflows.in_a_row or self._unused.latest:
            self.overflows.end_streak()
            self._unused.forget_latest()
        timeline = self._program.timeline
        numbers = self._program.steps.moment.step, update.loss, update.norm, update.learning_rate
        timeline.add(numbers)
        self.spikes.add(numbers)
        schedule = self._health.schedule
        if (update.norm or 0) > schedule.norm_to_watch or (update.learning_rate or 0) > schedule.rate_to_watch:
            schedule.hurry(numbers[0] + 1)
        if self._first_loss is None or len(timeline.latest) == 1:
            self._first_loss = loss if is_known(loss := timeline.latest[-1][1]) else None
        if self._unused.waiting:
            self._unused.confirm()

    def nonfinite_seen(
        self, adapter: FrameworkAdapter, suspect: Suspect, site: Hashable, moment: Moment | None = None
    ) -> None:
        if self._demands.current.until_nan:
            if moment is None:
                self._settle()
            moment = moment or self._program.steps.moment
            is_of_step = moment.batch is None and (self.outputs.has_trained or self._program.steps.has_optimizer)
            if is_of_step or not intent.expects_nans(current_stack()):
                self._unused.add(site, moment, partial(self._diagnose, adapter.find_origin, suspect), not is_of_step)

    def wants_output(self, call: ModelCall) -> bool:
        return self._demands.current.until_nan and self.outputs.is_wanted(call)

    def outputs_passed(self, count: int = 1, were_cleaned: bool = False) -> None:
        self.outputs.passed(count, were_cleaned)

    def nonfinite_output(self, adapter: FrameworkAdapter, output: BadOutput) -> None:
        if not self._demands.current.until_nan:
            return
        suspect = Suspect("value", tensor_of(output.model, "output"), output.tensor, is_unused=True)
        explain = cache(lambda: of_inference(self._diagnose(adapter.find_origin, suspect)))
        moment = output.moment or self._program.steps.moment
        if fault := self.outputs.failed(explain, output.stack, output.is_used, moment, self.responder):
            self._respond(endings.ended_by(self._dying_of, fault) if self._dying_of else fault)

    def check_losses(self) -> None:
        """Look at the losses that no update has followed. One that the program has seen itself was skipped by it."""
        if self._unused.waiting:
            self._losses = {}
            self._unused.confirm()
        for adapter in list(self._losses):
            self.check(adapter, Update())

    def _check_written(self, adapter: FrameworkAdapter, suspects: Sequence[Suspect]) -> bool:
        """Return whether the program has spoiled a weight itself, as a hand-written update or a constraint can."""
        if bad := adapter.first_nonfinite(suspects):
            self._handle(adapter, bad, Update())
        return bad is not None

    def check(self, adapter: FrameworkAdapter, update: Update) -> bool:
        if not self._demands.current.until_nan:
            self._losses = {}
            self.spikes.drop_pending()
            return False
        suspects = [*self._losses.pop(adapter, ()), *update.gradients]
        has_gradients = update.gradients or update.is_finite
        if self._dropped_pass and self._dropped_pass == self._pass_now() and has_gradients and update.rollback is None:
            return True  # Another optimizer has the rest of the gradients that were just skipped.
        is_mutable = adapter in self._program.mutable_states
        written = cast(HasMutableState, adapter).written_weights() if is_mutable and not update.weights else ()
        if written and self._check_written(adapter, written):
            return False
        every = [] if update.is_finite else [*suspects, *update.weights]
        bad = adapter.first_nonfinite(every) if every else None
        if bad is None:
            if suspects or update.is_finite:
                self.found_finite(update)
            if has_gradients or update.rollback:
                if self.spikes.pending and self._check_for_spike(adapter, update):
                    return True
                for listener in self.on_healthy:
                    listener(adapter, update)
            return False
        self.checks += bool(suspects)  # New weights that come alone had their gradients counted earlier.
        self.spikes.drop_pending()
        if bad.kind != "gradient" or update.scale is None:
            return self._handle(adapter, bad, update)
        if self.overflows.note(scale := update.scale()):
            return False
        fault = self._diagnose(adapter.find_origin, bad, remark=self.overflows.describe(scale))
        return not self.overflows.can_be_cured(fault, scale) and self._handle(adapter, bad, update, fault)

    def _check_for_spike(self, adapter: FrameworkAdapter, update: Update) -> bool:
        program, spikes = self._program, self.spikes
        # An optimizer that follows another on the same gradients comes too late to keep the weights as they were.
        stops = self._demands.current.until_spike and program.steps.phase is not Phase.UPDATED
        own = spikes.judge(adapter, update)
        agreed = adapter.agree(own) if stops and program.job and isinstance(adapter, contract.TalksToRanks) else None
        if is_fault := stops and (agreed or own) != "clean":
            why_kept = self._why_no_skip(update, is_alone=program.job is not None and agreed is None)
            explain = partial(spikes.explain, adapter, is_own=agreed in (None, own))
            if self._decide(adapter, update, explain, can_drop=True, why_kept=why_kept):
                spikes.skipped(adapter, self._in_a_row)
                return True
        spikes.applied(adapter, stops, is_fault)
        self._in_a_row = 0
        return False

    def program_ended(
        self, error: BaseException | None, diagnose: Callable[[Exception], Fault], is_final: bool
    ) -> None:
        """Check what no update has followed, and answer the error that ended the program if it is a fault."""
        demands, control = self._demands, self._control
        is_explained = False
        if self.outputs.standing:
            self.outputs.take_back_if_training()
        if demands.current.until_nan:
            self._dying_of = error if error is not None and tracebacks.is_about_numbers(error) else None
            try:
                for adapter in FrameworkAdapter.among(self._program.adapters):
                    adapter.program_ended()
            finally:
                self._dying_of = None
        if error is not None:
            self._settle()
            is_explained = demands.current.until_nan and self._died_of_nonfinite(error)
        if isinstance(error, Exception) and not is_explained:
            if demands.orders.on_exception or "exception" in demands.insisted:
                self._respond(endings.as_fault(error, self._program, diagnose))
            elif self._program.setup.can_pause and is_final:
                with self._program.error_boundary.attempt("show an exception"):
                    control.show_without_pausing(control.stop_at(diagnose(error)))
        if demands.current.until_nan:
            self.check_losses()
            self._health.program_ended()
        if self._is_auditing():
            self.audit_state()

    def _died_of_nonfinite(self, error: BaseException) -> bool:
        """Return whether the program died of a non-finite value, and answer that as a fault."""
        if self.outputs.standing and self.responder.count and tracebacks.is_about_numbers(error):
            self.responder.died()
            return True
        if fault := endings.nonfinite_behind(error, self._program, self._unused, self._diagnose):
            self._losses = {}
            self._unused.consumed(fault.origin)
            self._respond(endings.ended_by(error, fault))
        return fault is not None

    def _handle(self, adapter: FrameworkAdapter, bad: Suspect, update: Update, fault: Fault | None = None) -> bool:
        # With finite gradients the other ranks saw nothing. They apply the same finite update, so this one must too.
        job, can_undo = self._program.job, update.rollback is not None
        is_alone = job is not None and bad.kind == "loss" and adapter.first_nonfinite(update.gradients) is None

        can_drop = bad.kind != "weight" or can_undo
        if not can_drop:
            self.audit.reported(bad.name)
        # A `fault` that is known already is an overflow, which the loss scaler skips whatever is decided here.
        why_kept = self._why_no_skip(update, is_alone) if can_drop and fault is None else ""
        (step, applied), self._applied = self._applied or (0, None), None
        if applied and not can_drop and step == self._program.steps.moment.step:
            fault = replace(applied, origin=structs.replace(applied.origin, weights_changed=True))

        def explain() -> Fault:
            return fault or self._diagnose(adapter.find_origin, bad, can_undo)

        return self._decide(adapter, update, explain, can_drop, why_kept)

    def _why_no_skip(self, update: Update, is_alone: bool) -> str:
        """Return why the update must be left to run. There is no need to ask if the program ends ahead of it."""
        if self._program.setup.ends_at_fault:
            return ""
        return standing_down.NOT_ALL_RANKS if is_alone else update.why_no_skip() if update.why_no_skip else ""

    def _decide(
        self, adapter: FrameworkAdapter, update: Update, explain: Callable[[], Fault], can_drop: bool, why_kept: str
    ) -> bool:
        """Respond to a fault, and drop its update however that ends: by a command, a signal or an error of our own.

        Only an update with a reason `why_kept` runs unasked, just as it would without the debugger.
        """
        rollback, fault, let_through = update.rollback, None, False
        with self._program.error_boundary:
            fault = explain()
            can_drop = not fault.origin.weights_changed
            if can_drop and why_kept:
                caveat = f"{fault.origin.caveat} {standing_down.cannot_skip(why_kept)}".strip()
                fault = replace(fault, origin=structs.replace(fault.origin, can_skip=False, caveat=caveat))
                self._applied = (self._program.steps.moment.step, fault) if fault.origin.kind == "nonfinite" else None
            self._unused.consumed(fault.origin)
        if can_drop and rollback:
            rollback.take_back()
        self._in_a_row += 1
        try:
            with self._program.error_boundary:
                let_through = fault is not None and self._respond(fault)
        finally:
            is_dropped = can_drop and not (let_through or why_kept)
            if can_drop and rollback:
                rollback.finish(keep_update=not is_dropped)
            if is_dropped and isinstance(adapter, HasMutableState):
                with self._program.error_boundary:
                    adapter.roll_back_buffers()
        self._dropped_pass = self._pass_now() if is_dropped else None
        if is_dropped:
            self._health.update_skipped()
            self._program.timeline.mark(Mark(self._program.steps.moment.step, "skip", "The update was skipped"))
        return is_dropped

    def _pass_now(self) -> tuple[int, int]:
        return self._program.steps.moment.step, self._program.steps.backward_passes

    def _respond(self, fault: Fault) -> bool:
        if self.outputs.standing:
            self.outputs.take_back_if_training()
        log.note("fault", fault.origin.headline)
        return self.responder.respond(fault, self._in_a_row)

    def _publish(self, finding: Finding) -> None:
        program = self._program
        program.findings.add(finding)
        program.findings.flush()
        if program.setup.has_server:
            program.publisher.notice("unused", _UNUSED)

    def _diagnose(
        self,
        follow: Callable[[Suspect], OriginTrace],
        bad: Suspect,
        can_undo: bool = False,
        remark: str = "",
    ) -> Fault:
        """Follow a non-finite value back, and word its fault. If either fails, it is a fault all the same."""
        program = self._program
        with program.error_boundary.attempt("explain a NaN or Inf") as attempt:
            trace = follow(bad)
            self.audit.date(trace.end)
            trace = trace._replace(remark=f"{trace.remark} {remark}".strip())
            latest = [each[1] for each in program.timeline.latest[-_RECENT_LOSSES:]]
            losses = [each for each in (self._first_loss, *latest) if is_known(each)]
            if trace.batch:
                batch, examples = completed(trace.batch, trace.examples, program.adapters)
                trace = trace._replace(batch=batch, examples=examples)
            fault = diagnose(trace, bad, program, losses, can_undo=can_undo)
        if attempt.failure:
            fault = undiagnosed(bad, attempt.failure, program, can_undo=can_undo)
        only_infers = bad.kind == "value" and not (self.outputs.has_trained or program.steps.has_optimizer)
        return of_inference(fault) if only_infers else fault
