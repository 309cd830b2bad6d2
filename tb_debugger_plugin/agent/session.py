"""The session, which builds the agent's parts and takes the events of a step from the adapters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from threading import get_ident
from typing import Any

from ..schema.catalog import AFTER_UPDATE, BEFORE_UPDATE, Line, TensorInfo
from ..schema.control import Orders, Plan, Stop
from ..schema.moment import Moment
from . import log
from .boundaries import LOSS, Boundaries
from .call_names import LAST_CALL, SHARED_NAME
from .contract import Agent, Job, ModelCall, Write
from .contract.agent import FaultEvents, HealthEvents, LineEvents
from .demand import Demand
from .demand_keeper import DemandKeeper
from .faults.diagnosis import Fault
from .faults.exceptions import tracebacks
from .faults.options import FaultOptions
from .faults.policy import FaultPolicy
from .health.sampler import HealthSampler
from .lines.control import LineControl
from .lines.moments import LineMoments
from .live import LiveCapture
from .observer import Observer
from .program import Program
from .steps import Phase
from .stops.run_control import RunControl
from .values import Value


def _view_of(path: str) -> Any:
    """Make a read-only attribute that costs no Python call, since adapters read some of them in every hook."""
    return property(attrgetter(path))


class Session:
    """The agent, as `contract.Agent` describes it. Each event moves the step's machine, and sets the parts to work."""

    demand: Demand = _view_of("demands.current")
    moment: Moment = _view_of("program.steps.moment")
    has_optimizer: bool = _view_of("program.steps.has_optimizer")
    job: Job | None = _view_of("program.job")
    wired_at: Mapping[str, tuple[Line, ...]] = _view_of("program.wired_at")

    def __init__(
        self,
        options: FaultOptions,
        detach: Callable[[], None],
        has_server: bool = True,
        observe: Callable[[Program], Observer] | None = None,
    ) -> None:
        """`detach` removes every hook. `observe` makes an observer, which takes the place of all checking."""
        self.is_open = True
        self._detach = detach
        self.program = program = Program(options, detach, has_server, is_observed=observe is not None)
        self._steps = steps = program.steps
        self._observer = observer = observe(program) if observe else None
        self.error_boundary = boundary = program.error_boundary
        self.attempt, self.tracing = boundary.attempt, boundary.tracing
        self.setup = program.setup
        self.listing = program.publisher
        self.report_gap = program.findings.add_gap
        self.joined_job = program.joined_job
        self.layer_wired = program.layer_wired
        self.pass_abandoned = steps.pass_abandoned
        self.live = LiveCapture(program.publisher, lambda: self.moment)
        self.health = HealthSampler(program)
        self.demands = demands = DemandKeeper(program, self.live, self.health, observer)
        self.line_moments = LineMoments(program, demands)
        self.control = RunControl(program, demands, self.line_moments.here, self._stop_ended)
        self.lines = LineControl(program, demands, self.control, self.line_moments)
        self.boundaries = Boundaries(
            program, steps, demands, self.control, self.lines, self.health, self.live, observer, self._detach_once
        )
        self.faults = FaultPolicy(program, demands, self.control, self.health, self.settle)
        self._applied: Demand | None = None  # The adapters have this steady demand, and nothing else has changed.
        self._snapshot_at: int | None = None  # So many updates and steps had ended at the buffers' snapshot.
        log.note_calls("event", self, Agent)
        log.note_calls("faults", self.faults, FaultEvents)
        log.note_calls("health", self.health, HealthEvents)
        log.note_calls("lines", self.lines, LineEvents)

    @property
    def is_between_steps(self) -> bool:
        return self._steps.phase in (Phase.WAITING, Phase.UPDATED) and not self._steps.is_evaluating

    def optimizer_made(self, optimizer: object | None) -> None:
        self._steps.optimizer_made(optimizer)
        self.faults.spikes.start_over(id(optimizer))
        self.program.program_step.expire()
        self.listing.announce(TensorInfo(point, "point") for point in (BEFORE_UPDATE, AFTER_UPDATE))

    def model_added(self, replaces_another: bool) -> None:
        if replaces_another:
            self._steps.pass_abandoned()
            self.faults.spikes.start_over()
        self.faults.audit.model_added()
        self.listing.announce([LOSS])
        self.demands.model_added()

    def model_called(self, call: ModelCall) -> None:
        steps, boundaries = self._steps, self.boundaries
        if get_ident() != self.program.training_thread:
            self._claim_thread()
        if self.demands.current.until_nan:
            self.faults.model_called()
        boundaries.cross(crossed := steps.model_called(call))
        if self._observer:
            boundaries.tell_observer(self._observer, ())
        if self.setup.has_server:
            self.line_moments.pass_reached(call)
        demand = self.demands.current
        if demand.samples_health:
            self.health.model_called()
            self.faults.step_sampled()
        if demand is not self._applied or "step_began" not in crossed:
            self._apply(demand)
            self._applied = demand if demand.is_steady and "step_began" in crossed else None
        elif demand.until_nan:
            self._keep_snapshot()

    def name_call(self, layer: str) -> str:
        name = self._steps.names.name(layer)
        if name.endswith(LAST_CALL):
            self.listing.notice("calls", SHARED_NAME)
        return name

    def before_watch(self, name: str) -> None:
        self.listing.announce([TensorInfo(name, "watch", "watch")])
        if self.is_between_steps:
            self._claim_thread()
            self.boundaries.cross(self._steps.tensor_watched())

    def tensor_computed(
        self, name: str, value: Value, write: Write | None = None, traced: tuple[Line, ...] = ()
    ) -> None:
        with self.program.lock:
            demand = self.demands.current
            if self._observer:
                self._observer.tensor_computed(name, value)
            elif demand.only_keeps:
                self.control.keep(name, value, demand)
            else:
                if name in demand.live:
                    self.live.capture(name, value)
                self.control.meet_tensor(name, value, write, traced)

    def backward_began(self) -> None:
        if get_ident() != self.program.training_thread:
            self._claim_thread()
        if crossed := self._steps.backward_began():
            self.boundaries.cross(crossed)
            if self.setup.has_server:
                self.line_moments.pass_reached(None)
        if self._observer:
            self._observer.backward_began()

    def backward_ended(self) -> None:
        if crossed := self._steps.backward_ended():
            self.boundaries.cross(crossed)

    def update_began(self, optimizer: object) -> None:
        if crossed := self._steps.update_began(optimizer):
            self.boundaries.cross(crossed)
        if self.line_moments.awaits_update:
            self.line_moments.update_reached()

    def gradients_ready(
        self, gradients: Mapping[str, tuple[Value, Write | None]], traced: tuple[Line, ...] = ()
    ) -> None:
        with self.program.lock:
            for name, (value, write) in gradients.items():
                self.tensor_computed(name, value, write, traced)
            writes = {name: write for name, (_, write) in gradients.items() if write}
            self.control.meet_point(BEFORE_UPDATE, writes, traced)
            if self._observer:
                self._observer.gradients_ready(traced)

    def update_ended(self, optimizer: object) -> None:
        program = self.program
        if self._observer or self.demands.current.may_pause:
            with program.lock:
                if self._observer:
                    self._observer.update_ended()
                self.control.meet_update_end()
        if self._steps.update_ended(optimizer):
            for adapter in program.step_followers:
                adapter.step_ended()
            program.publisher.flush()  # The next model call may be a long time coming.
            if not self.demands.current.is_steady:
                self.boundaries.detach_if_told()

    def updates_ran(self, optimizer: object, count: int) -> None:
        self.boundaries.cross(self._steps.updates_ran(optimizer, count))
        if self.setup.can_pause:
            self.program.program_step.read(at_once=False)

    def break_here(self, traced: tuple[Line, ...] = ()) -> None:
        if not traced:
            self._claim_thread()
        with self.program.lock:
            self.control.break_here(traced)

    def request_step(self) -> None:
        self.boundaries.cross(self._steps.before_request())
        if self.demands.current.until_nan:
            self.faults.check_losses()
        self.boundaries.cross(self._steps.step_requested())

    @contextmanager
    def waiting_in_framework(self) -> Iterator[None]:
        self._claim_thread()
        with self.control.pauses.signals.listening():
            yield
        with self.error_boundary:
            self.lines.follow()  # A stop on the framework's thread may have set breakpoints, which this one must trace.

    def settle(self) -> None:
        """End the last step, since the program has gone on to something else and no other optimizer follows."""
        self.boundaries.cross(self._steps.settle())

    @contextmanager
    def checking(self, options: FaultOptions) -> Iterator[None]:
        """Make the faults inside the block those that the options name, and answer them as they say."""
        with ExitStack() as stack:
            if self._observer:
                self.report_gap("check", "A tbdbg.check block checks nothing while a run is recorded.")
            else:
                stack.callback(self._follow_new_orders)
                stack.enter_context(self.demands.insisting_on(options.break_on))
                stack.enter_context(self.setup.using(options))
                stack.enter_context(self.faults.responding_as(options))
                self._follow_new_orders()
                self.faults.audit.block_began()
            yield

    def program_ended(
        self, error: BaseException | None, diagnose: Callable[[Exception], Fault], is_final: bool
    ) -> None:
        """Judge what no update has followed, and the error that ended the program.

        Without `is_final`, only a notebook's cell or a checked block has ended.
        """
        with self.error_boundary:
            self.lines.program_ended()
        if self.is_open and not self.faults.responder.has_exited and not isinstance(error, KeyboardInterrupt):
            with self.error_boundary:
                self.faults.program_ended(tracebacks.behind(error), diagnose, is_final)

    def close(self) -> None:
        self.is_open = False
        self.demands.obey(Orders(Plan("detach")))
        self.control.pauses.release()
        self.lines.close()

    def abandon(self) -> None:
        """Let go of every lock in a forked child, where a thread that no longer exists may hold one."""
        self.listing.abandon()
        self.lines.abandon()
        self.demands.abandon()

    def _detach_once(self) -> None:
        if self.is_open:
            self._detach()

    def _claim_thread(self) -> None:
        if get_ident() != self.program.training_thread:
            self.program.train_on_this_thread()
            self._applied = None

    def _stop_ended(self, stop: Stop) -> None:
        self.lines.released(self.demands.current.decider.plan, stop)
        self.demands.stop_ended()
        self._follow_new_orders()

    def _follow_new_orders(self) -> None:
        self.demands.refresh()
        if get_ident() == self.program.training_thread:  # Hooks belong to the thread that sets them.
            self._apply(self.demands.current)

    def _apply(self, demand: Demand) -> None:
        for adapter in self.program.step_followers:
            adapter.apply(demand)
        self.lines.follow()
        if demand.until_nan:
            self._keep_snapshot()
        else:
            self._snapshot_at = None

    def _keep_snapshot(self) -> None:
        """Have the buffers copied once for each step and update, since a batch may have to be skipped."""
        if self._snapshot_at != self._steps.endings and self._steps.moment.batch is None:
            self._snapshot_at = self._steps.endings
            for adapter in self.program.mutable_states:
                adapter.snapshot_buffers()
