"""The work that belongs at the boundaries of steps, passes and evaluation batches."""

from collections.abc import Callable

from ..schema.catalog import TensorInfo
from . import log
from .demand import Demand
from .demands import Demands
from .health.sampler import HealthSampler
from .lines.control import LineControl
from .live import LiveCapture
from .observer import Observer
from .program import Program
from .steps import Crossed
from .stops.run_control import RunControl

LOSS = TensorInfo("loss", "loss", "loss")


class Boundaries:
    """Tells each part of the boundaries that the step's machine has crossed."""

    def __init__(
        self,
        program: Program,
        demands: Demands,
        control: RunControl,
        lines: LineControl,
        health: HealthSampler,
        live: LiveCapture,
        observer: Observer | None,
        detach: Callable[[], None],
    ) -> None:
        self.evaluation_batches = 0
        self._program = program
        self._steps = program.steps
        self._demands = demands
        self._control = control
        self._lines = lines
        self._health = health
        self._live = live
        self._observer = observer
        self._detach = detach
        self._settled: Demand | None = None  # The latest step began under this steady demand, and kept nothing.

    def cross(self, boundaries: Crossed) -> None:
        """Do the work of each boundary, in order. The step's machine has passed them all already."""
        if not boundaries:
            return
        if log.is_on:
            log.note("steps", f"{', '.join(boundaries)}; now {self._steps.moment}")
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
            if self._demands.current is not self._settled or self._settled.decider.follows_lines:
                self._lines.follow()
        if self._demands.current is not self._settled:
            self.detach_if_told()
        if self._observer:
            self.tell_observer(self._observer, boundaries)

    def tell_observer(self, observer: Observer, boundaries: Crossed) -> None:
        with self._program.lock:
            observer.moved(boundaries)
            self._demands.refresh()

    def detach_if_told(self) -> None:
        """Detach if the plan says so. Hooks can come out only between steps or batches, on the training thread."""
        if self._demands.current.decider.plan.mode == "detach":
            self._detach()

    def _begin_step(self) -> None:
        demands, control, step = self._demands, self._control, self._steps.moment.step
        demand = demands.current
        is_sample_due = demand.until_nan and step >= self._health.schedule.due_step
        is_routine = demand is self._settled and not is_sample_due and control.captures.is_empty
        if demand.keeps_watched or not is_routine:  # The first holds exactly while a stop could be shown.
            self._read_program_step()
        if is_routine:
            return
        if demand.is_quiet:
            control.let_go()
        else:
            self._program.publisher.announce([LOSS] if self._steps.has_optimizer else [])
            demands.refresh()
            control.step_began()
            orders = demands.current.decider.orders
            self._health.begin(step, orders.health, orders.until_nan)
            self._next_frame()
            control.meet_weights()
        demand = demands.current
        self._settled = demand if demand.is_steady else None

    def _end_step(self) -> None:
        if self._steps.ends_at != "update":
            for adapter in self._program.step_followers:
                adapter.step_ended()
        elif self._demands.current is self._settled:
            return
        self._program.publisher.flush()
        if self._demands.current.is_quiet:
            return
        if self._health.is_sampling:
            self._health.finish()
        self._demands.step_ended()
        self._next_frame(begins=False)

    def _begin_pass(self) -> None:
        self._control.captures.claim_watched(self._steps.moment)
        if not self._demands.current.is_quiet:
            self._health.pass_began()
            self._control.pass_began()

    def _begin_batch(self) -> None:
        self.evaluation_batches += 1
        self._read_program_step()
        self._control.captures.claim_watched(self._steps.moment)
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
        self._control.captures.claim_watched(self._steps.moment)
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
