"""The session is the agent itself. Adapters tell it what the program does, and it sets the other parts to work."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from msgspec import structs

from ..schema import messages
from ..schema.catalog import AFTER_UPDATE, BEFORE_UPDATE, Line, TensorInfo
from ..schema.control import Breakpoint, Orders, Plan
from ..schema.decisions import STEPS_TO_LIST, Decider
from ..schema.health import Finding
from ..schema.moment import Moment
from ..schema.origin import FaultKind
from .contract import Adapter, Job, MarkedLines, ModelCall, Suspect, Update, Write
from .demand import Demand, demand_for
from .error_boundary import ErrorBoundary
from .faults.diagnosis import Fault
from .faults.options import OF_UPDATES, FaultOptions
from .faults.policy import FaultPolicy
from .faults.response import Responder
from .health.findings import Findings
from .health.sampler import HealthSampler
from .launches import this_launch
from .lines.control import LineControl
from .live import LiveCapture
from .program_step import ProgramStep
from .steps import Crossed, Phase, Steps
from .stops.run_control import RunControl
from .timeline import TimelineRecorder
from .uplink.publisher import Publisher
from .values import State, Value

_LOSS = TensorInfo("loss", "loss", "loss")
_STEPS_NEAR_STOP = 2
_UNUSED = "A NaN or Inf came up that no update used, so nothing stopped. Health has its origin."


class Session:
    """It implements `contract.Agent`, where each event is described."""

    def __init__(self, options: FaultOptions, detach: Callable[[], None], has_server: bool = True) -> None:
        """`detach` removes every hook. Without `has_server`, no TensorBoard will ever be connected."""
        self.launch = this_launch()
        self.error_boundary = ErrorBoundary(detach)
        self.publisher = self.listing = Publisher()
        self.steps = Steps()
        self.adapters: list[Adapter] = []
        self.program_step = ProgramStep(self.steps, self.adapters)
        self.findings, self.timeline = Findings(self.publisher), TimelineRecorder()
        self.live, self.health = LiveCapture(self.publisher, lambda: self.moment), HealthSampler(self)
        self.faults = FaultPolicy(
            self,
            self.error_boundary,
            lambda fault: self.responder.respond(fault),
            self._found,
            options.spike_sensitivity,
        )
        self.job: Job | None = None
        self.wired_at: dict[str, tuple[Line, ...]] = {}
        self.gaps: dict[str, str] = {}
        self.responder: Responder = Responder(self, options)
        self.has_server, self.traces_ops = has_server, options.traces_ops
        self.only_checks = not (has_server or options.save)
        self.evaluation_batches = 0
        self.is_open = True
        self._detach = detach
        self._insisted: frozenset[FaultKind] = frozenset()  # A `tbdbg.check` block stops at these, whatever the orders.
        self._hits: Counter[Breakpoint] = Counter()
        self.lock = threading.RLock()  # Backward passes and replicas run on other threads.
        self._swapping = threading.RLock()  # The connection's thread replaces the demand too.
        self._steps_to_list = 0 if self.only_checks else STEPS_TO_LIST
        self._has_checkpoint = False
        self._steady_demand: Demand | None = None
        self._steps_near_stop = 0  # For so many more steps, a stop at a line counts as expected.
        self.lines = LineControl(self)
        self.demand: Demand
        self.orders = _breaking_on(Orders(Plan("continue")), options.break_on)
        self.obey(self.orders)
        self.control = RunControl(self, self._stop_ended)

    @property
    def moment(self) -> Moment:
        return self.steps.moment

    @property
    def has_optimizer(self) -> bool:
        return self.steps.has_optimizer

    @property
    def is_between_steps(self) -> bool:
        return self.steps.phase in (Phase.WAITING, Phase.UPDATED) and not self.steps.is_evaluating

    @property
    def can_pause(self) -> bool:
        return self.publisher.is_connected

    @property
    def options(self) -> FaultOptions:
        return self.responder.options

    @property
    def shows_faults(self) -> bool:
        return self.publisher.is_connected or self.options.save is not None

    @property
    def ends_at_fault(self) -> bool:
        return self.options.on_fault == "exit"

    @property
    def never_lets_through(self) -> bool:
        return self.options.on_fault != "pause" or not self.has_server

    def state(self) -> Iterator[State]:
        for adapter in self.adapters:
            yield from adapter.state()

    def obey(self, orders: Orders) -> None:
        """It is called from any thread."""
        with self._swapping:
            self.orders = orders
            orders = _breaking_on(orders, self._insisted)
            self._swap_demand(Decider(orders, self.publisher.catalog, self._hits, short_names=True))

    @contextmanager
    def checking(self, options: FaultOptions) -> Iterator[None]:
        """Inside the block, faults are those that the options name, and are answered as they say."""
        outer, outer_sensitivity = (self.responder, self._insisted), self.faults.spikes.sensitivity
        self.faults.spikes.set_sensitivity(
            options.spike_sensitivity if "spike" in options.break_on else outer_sensitivity
        )
        self.responder, self._insisted = Responder(self, options, prints=False), self._insisted | options.break_on
        self.obey(self.orders)
        self._released()
        try:
            yield
        finally:
            self.responder, self._insisted = outer
            self.faults.spikes.set_sensitivity(outer_sensitivity)
            self.obey(self.orders)
            self._released()

    def _swap_demand(self, decider: Decider | None = None) -> None:
        with self._swapping:
            self.demand = demand_for(
                decider or self.demand.decider,
                self.steps.moment.step,
                evaluating=self.steps.is_evaluating,
                connected=self.shows_faults,
                listing=self._steps_to_list > 0 or (self.health.is_sampling and self.health.is_first),
                live=self.live.wanted,
                health=self.health.is_sampling,
                has_just_stopped=self._steps_near_stop > 0,
            )

    def _apply_demand(self) -> None:
        demand = self.demand
        for adapter in self.adapters:
            adapter.apply(demand)
        self.lines.follow()
        if not demand.until_nan:
            self._has_checkpoint = False
        elif not (self._has_checkpoint or self.steps.is_evaluating):
            self._has_checkpoint = True
            for adapter in self.adapters:
                adapter.checkpoint()

    def _stop_ended(self) -> None:
        self._steps_near_stop = _STEPS_NEAR_STOP if self.demand.decider.follows_lines else 0
        self._released()

    def _released(self) -> None:
        self._swap_demand()
        if threading.get_ident() == self.control.training_thread:  # Hooks belong to the thread that sets them.
            self._apply_demand()

    def close(self) -> None:
        self.is_open = False
        self.obey(Orders(Plan("detach")))
        self.control.pauses.release()
        self.lines.close()

    def abandon(self) -> None:
        """It is called in a forked child, where a thread that no longer exists may hold a lock."""
        self.publisher.abandon()
        self.lines.abandon()
        self._swapping = threading.RLock()

    def settle(self) -> None:
        """The program is ending, so its last step is over."""
        self._cross(self.steps.settle())

    def program_ended(
        self, error: BaseException | None, diagnose: Callable[[Exception], Fault], is_final: bool
    ) -> None:
        """Gives the verdict on what no update has followed, and on the error that ended the program.

        Without `is_final`, only a notebook's cell or a checked block has ended.
        """
        with self.error_boundary:
            self.lines.program_ended()
        if not self.is_open or self.responder.has_exited or isinstance(error, KeyboardInterrupt):
            return
        with self.error_boundary:
            is_explained = False
            if self.demand.until_nan:
                for adapter in self.adapters:
                    adapter.program_ended()
            if error is not None:
                self.settle()
                is_explained = self.demand.until_nan and self.faults.program_failed(error, self.adapters)
            if isinstance(error, Exception) and not is_explained:
                if self.orders.on_exception or "exception" in self._insisted:
                    self.responder.respond(diagnose(error))
                elif self.can_pause and is_final:
                    self.control.tell(self.control.stop_at(diagnose(error)))
            if self.demand.until_nan:
                self.faults.check_losses()
                self.health.program_ended()

    def cannot_see(self, key: str, text: str) -> None:
        if self.gaps.get(key) != text:
            self.gaps[key] = text
            self.findings.on_change()
        self.publisher.notice(key, text)

    def joined(self, job: Job, timeout: str) -> None:
        self.job = job
        self.findings.on_change()  # Each rank has a file of its own.
        self.publisher.stand("job", messages.Joined(job.id, job.rank))
        text = f"Ranks that run on wait for the paused ones at their next collective op, which times out {timeout}."
        self.publisher.notice("collective_timeout", text)

    def optimizer_made(self, optimizer: object | None) -> None:
        self.steps.optimizer_made(optimizer)
        self.faults.spikes.start_over(id(optimizer))
        self.program_step.expire()
        self.publisher.announce(TensorInfo(point, "point") for point in (BEFORE_UPDATE, AFTER_UPDATE))

    def model_added(self, replaces_another: bool) -> None:
        if replaces_another:
            self.steps.pass_abandoned()
            self.faults.spikes.start_over()
        self._steady_demand = None
        self.publisher.announce([_LOSS])
        if not self.only_checks:
            self._steps_to_list = STEPS_TO_LIST + (self.steps.phase is Phase.UPDATED)
            self._swap_demand()

    def model_called(self, call: ModelCall) -> None:
        demand, thread = self.demand, threading.get_ident()
        is_as_before = demand is self._steady_demand and thread == self.control.training_thread
        if demand.until_nan and self.steps.moment.step + 1 >= self.health.schedule.due_step:
            is_as_before = False
        if is_as_before and self.control.captures.is_empty and self.steps.begins_next_step(call):
            self._begin_steady_step(demand)
            return
        self.control.training_thread = thread
        if demand.until_nan:
            self._cross(self.steps.settle())
            self.faults.model_called(self.adapters)
        self._cross(crossed := self.steps.model_called(call))
        if self.demand.samples_health:
            self.health.model_called()
        self._apply_demand()
        self._steady_demand = self.demand if self.demand.is_steady and "step_began" in crossed else None

    def _begin_steady_step(self, demand: Demand) -> None:
        """The last step began under this very demand and kept nothing, so most of a boundary's work is done."""
        if demand.decider.follows_lines:
            self.lines.follow()
        if demand.keeps_watched:  # That is so exactly while a stop could be shown.
            self.program_step.read(at_once=False)
        if demand.until_nan:
            self.faults.is_pass_dropped = False
            self.faults.model_called(self.adapters)
            self._has_checkpoint = True
            for adapter in self.adapters:
                adapter.checkpoint()

    def pass_abandoned(self) -> None:
        self.steps.pass_abandoned()

    def name_call(self, layer: str) -> str:
        return self.steps.names.name(layer)

    def before_watch(self, name: str) -> None:
        self.publisher.announce([TensorInfo(name, "watch", "watch")])
        if self.is_between_steps:
            self.control.training_thread = threading.get_ident()
            self._cross(self.steps.tensor_watched())

    def tensor_computed(
        self, name: str, value: Value, write: Write | None = None, traced: tuple[Line, ...] = ()
    ) -> None:
        with self.lock:
            demand = self.demand
            if demand.only_keeps:
                self.control.keep(name, value, demand)
                return
            if name in demand.live:
                self.live.capture(name, value)
            self.control.meet_tensor(name, value, write, traced)

    def backward_began(self) -> None:
        self.control.training_thread = threading.get_ident()
        self.faults.is_pass_dropped = False
        if crossed := self.steps.backward_began():
            self._cross(crossed)

    def loss_computed(self, adapter: Adapter, loss: Any) -> None:
        if self.demand.until_nan:
            self.faults.loss_computed(adapter, loss)

    def backward_ended(self) -> None:
        if crossed := self.steps.backward_ended():
            self._cross(crossed)

    def update_began(self, optimizer: object) -> None:
        self.faults.spikes.optimizer = id(optimizer)
        if crossed := self.steps.update_began(optimizer):
            self._cross(crossed)

    def gradients_ready(
        self, gradients: Mapping[str, tuple[Value, Write | None]], traced: tuple[Line, ...] = ()
    ) -> None:
        with self.lock:
            for name, (value, write) in gradients.items():
                self.tensor_computed(name, value, write, traced)
            writes = {name: write for name, (_, write) in gradients.items() if write}
            self.control.meet_point(BEFORE_UPDATE, writes, traced)

    def check(self, adapter: Adapter, update: Update) -> bool:
        if not self.demand.until_nan:
            self.faults.disarm()
            return False
        return self.faults.check(adapter, update)

    def found_finite(self, update: Update) -> None:
        self.faults.found_finite(update)

    def sighted(self, adapter: Adapter, suspect: Suspect, site: Hashable, moment: Moment | None = None) -> None:
        if self.demand.until_nan:
            self._cross(() if moment else self.steps.settle())
            self.faults.sighted(adapter, suspect, site, moment or self.moment)

    def gradients_dropped(self, adapter: Adapter) -> None:
        self.faults.gradients_dropped(adapter)

    def update_ended(self, optimizer: object) -> None:
        self.control.operands.has_updated, self._has_checkpoint = True, False
        if self.demand.may_pause:
            with self.lock:
                self.control.meet_point(AFTER_UPDATE, {})
            self._has_checkpoint = False
        if self.steps.update_ended(optimizer):
            for adapter in self.adapters:
                adapter.step_ended()
            self.publisher.flush()  # The next model call may be a long time coming.
            if not self.demand.is_steady:
                self._detach_if_told()

    def updates_ran(self, optimizer: object, count: int) -> None:
        self._cross(self.steps.updates_ran(optimizer, count))
        if self.can_pause:
            self.program_step.read(at_once=False)

    def break_here(self, traced: tuple[Line, ...] = ()) -> None:
        if not traced:
            self.control.training_thread = threading.get_ident()
        self._cross(self.steps.settle())
        with self.lock:
            self.control.break_here(traced)

    def marked_lines(self) -> MarkedLines:
        self.lines.follow()
        return self.lines.marked

    def traced_line_ran(self, stack: tuple[Line, ...], results: Mapping[str, Value]) -> None:
        self.lines.traced_line_ran(stack, results)

    def request_step(self) -> None:
        self._cross(self.steps.before_request())
        if self.demand.until_nan:
            self.faults.check_losses()
        self._cross(self.steps.step_requested())

    def handing_over(self) -> AbstractContextManager[None]:
        self.control.training_thread = threading.get_ident()
        return self.control.pauses.signals.listening()

    def _cross(self, boundaries: Crossed) -> None:
        """Does the work that belongs at each boundary, in order. The step's machine has passed them all already."""
        if not boundaries:
            return
        with self.lock:
            for boundary in boundaries:
                if boundary == "step_ended":
                    self._end_step()
                elif boundary == "step_began":
                    self._begin_step()
                elif boundary == "batch_began":
                    self._begin_batch()
                elif boundary == "promoted":
                    self.control.captures.promote(self.moment)
                    self.health.schedule.hurry(self.moment.step + 1)  # A model in eval mode has learnt.
                    self._swap_demand()
                elif boundary == "pass_began":
                    self._begin_pass()
                else:
                    self._end_evaluation(is_mid_step="step_began" not in boundaries)
            self.lines.follow()
        self._detach_if_told()

    def _begin_step(self) -> None:
        self._read_program_step()
        if self.demand.is_quiet:
            self.control.let_go()
            return
        self.publisher.announce([_LOSS] if self.has_optimizer else [])
        self._swap_demand()
        self.control.step_began()
        orders = self.demand.decider.orders
        self.health.begin(self.moment.step, orders.health, orders.until_nan)
        self._next_frame()
        self.control.meet_weights()

    def _begin_batch(self) -> None:
        self.evaluation_batches += 1
        self._read_program_step()
        self.control.captures.claim_watched(self.moment)
        if not self.demand.is_quiet:
            self._swap_demand()
            self.control.batch_began()
            self._next_frame()
            self.publisher.flush()

    def _begin_pass(self) -> None:
        self.control.captures.claim_watched(self.moment)
        if not self.demand.is_quiet:
            self.health.pass_began()
            self.control.pass_began()

    def _end_evaluation(self, is_mid_step: bool) -> None:
        """A stop at the start of a step still shows the last evaluation batch."""
        self.control.captures.claim_watched(self.moment)
        if is_mid_step:
            self.control.captures.drop_evaluation()
        self._next_frame(begins=is_mid_step)

    def _end_step(self) -> None:
        if self.steps.ends_at != "update":
            for adapter in self.adapters:
                adapter.step_ended()
        self.publisher.flush()
        self.faults.is_pass_dropped = False
        if self.demand.is_quiet:
            return
        if self.health.is_sampling:
            self.health.finish()
        self._steps_to_list = max(0, self._steps_to_list - 1)
        self._steps_near_stop = max(0, self._steps_near_stop - 1)
        self._has_checkpoint = False
        self._next_frame(begins=False)

    def _next_frame(self, begins: bool = True) -> None:
        order = self.demand.decider.orders.live
        self.live.finish(self.state())
        if begins and order:
            self.live.begin(order, self.moment)
        self._swap_demand()

    def _read_program_step(self) -> None:
        if self.can_pause or self.demand.until_nan:
            self.program_step.read(at_once=self.demand.may_pause)

    def _detach_if_told(self) -> None:
        """Only between steps or batches, and on the training thread, can every hook be taken out."""
        if self.is_open and self.demand.decider.plan.mode == "detach":
            self._detach()

    def _found(self, finding: Finding) -> None:
        self.findings.add(finding)
        self.findings.tell()
        if self.has_server and finding.rule == "unused_nonfinite":
            self.publisher.notice("unused", _UNUSED)


def _breaking_on(orders: Orders, kinds: frozenset[FaultKind]) -> Orders:
    """A NaN is the worst of spikes, so whoever stops at those stops at it too."""
    return structs.replace(
        orders,
        until_nan=orders.until_nan or not kinds.isdisjoint(OF_UPDATES),
        until_spike=orders.until_spike or "spike" in kinds,
        on_exception=orders.on_exception or "exception" in kinds,
    )
