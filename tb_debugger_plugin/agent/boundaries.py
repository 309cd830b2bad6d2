"""The work that belongs at the boundaries of steps, passes and evaluation batches."""

from collections.abc import Callable
from dataclasses import dataclass

from ..schema.catalog import TensorInfo
from . import log
from .demand import Demand
from .demand_keeper import DemandKeeper
from .health.sampler import HealthSampler
from .lines.control import LineControl
from .live import LiveCapture
from .observer import Observer
from .program import Program
from .steps import Crossed, Steps
from .stops.run_control import RunControl

LOSS = TensorInfo("loss", "loss", "loss")
_OF_STEPS = frozenset({"step_ended", "step_began"})


@dataclass(eq=False)
class Boundaries:
    """Tells each part of the boundaries that the step's machine has crossed."""

    _program: Program
    _steps: Steps
    _demands: DemandKeeper
    _control: RunControl
    _lines: LineControl
    _health: HealthSampler
    _live: LiveCapture
    _observer: Observer | None
    _detach: Callable[[], None]
    _steady: Demand | None = None  # The latest step began under this demand, which is the same at every step.
    evaluation_batches: int = 0
    listener: Callable[[Crossed], None] | None = None  # It is told last, and may end the program.

    def cross(self, boundaries: Crossed) -> None:
        """Do the work of each boundary, in order. Between two steady steps nearly all of it is done already."""
        if not boundaries:
            return
        if log.is_on:
            log.note("steps", f"{', '.join(boundaries)}; now {self._steps.moment}")
        demand, steps = self._demands.current, self._steps
        is_as_before = demand is self._steady and steps.ends_at == "update" and _OF_STEPS.issuperset(boundaries)
        is_sample_due = demand.until_nan and steps.moment.step >= self._health.schedule.due_step
        if is_as_before and not (is_sample_due or self.listener) and self._control.captures.is_empty:
            if demand.keeps_watched:  # That is so exactly while a stop could be shown.
                self._read_program_step()
            if demand.decider.follows_lines:
                self._lines.boundary_crossed()
            return
        with self._program.lock:
            for boundary in boundaries:
                if boundary == "step_ended":
                    self._end_step()
                elif boundary == "step_began":
                    self._begin_step()
                elif boundary == "batch_began":
                    self._begin_batch()
                elif boundary == "promoted":
                    self._promote_batch()
                elif boundary == "pass_began":
                    self._begin_pass()
                else:
                    self._end_evaluation(is_mid_step="step_began" not in boundaries)
            self._lines.boundary_crossed()
        self.detach_if_told()
        if self._observer:
            self.tell_observer(self._observer, boundaries)
        if self.listener:
            self.listener(boundaries)

    def tell_observer(self, observer: Observer, boundaries: Crossed) -> None:
        with self._program.lock:
            observer.moved(boundaries)
            self._demands.refresh()

    def detach_if_told(self) -> None:
        """Detach if the plan says so. Hooks can come out only between steps or batches, on the training thread."""
        if self._demands.current.decider.plan.mode == "detach":
            self._detach()

    def _begin_step(self) -> None:
        demands, control = self._demands, self._control
        self._read_program_step()
        if demands.current.is_quiet:
            control.let_go()
        else:
            self._program.publisher.announce([LOSS] if self._steps.has_optimizer else [])
            demands.refresh()
            control.step_began()
            orders = demands.current.decider.orders
            self._health.begin(self._steps.moment.step, orders.health, orders.until_nan)
            self._next_frame()
            control.meet_weights()
        demand = demands.current
        self._steady = demand if demand.is_steady else None

    def _end_step(self) -> None:
        if self._steps.ends_at != "update":
            for adapter in self._program.step_followers:
                adapter.step_ended()
        self._program.publisher.flush()
        if self._demands.current.is_quiet:
            return
        if self._health.is_sampling:
            self._health.finish()
        self._demands.step_ended()
        self._next_frame(begins=False)

    def _begin_pass(self) -> None:
        self._control.claim_watched(self._steps.moment)
        if not self._demands.current.is_quiet:
            self._health.pass_began()
            self._control.pass_began()

    def _begin_batch(self) -> None:
        self.evaluation_batches += 1
        self._read_program_step()
        self._control.claim_watched(self._steps.moment)
        if not self._demands.current.is_quiet:
            self._demands.refresh()
            self._control.batch_began()
            self._next_frame()
            self._program.publisher.flush()

    def _promote_batch(self) -> None:
        self._control.captures.promote(self._steps.moment)
        self._health.schedule.hurry(self._steps.moment.step + 1)  # A model in eval mode has learnt.
        self._demands.refresh()

    def _end_evaluation(self, is_mid_step: bool) -> None:
        """Let go of the evaluation's tensors, unless a step begins: a stop there still shows the last batch."""
        self._control.claim_watched(self._steps.moment)
        if is_mid_step:
            self._control.captures.drop_evaluation()
        self._next_frame(begins=is_mid_step)

    def _next_frame(self, begins: bool = True) -> None:
        order = self._demands.current.decider.orders.live
        self._live.finish(self._program.state())
        if begins and order:
            self._live.begin(order, self._steps.moment)
        self._demands.refresh()

    def _read_program_step(self) -> None:
        demand = self._demands.current
        if demand.until_nan or self._program.setup.can_pause:
            self._program.program_step.read(at_once=demand.may_pause)
