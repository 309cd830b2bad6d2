"""This joins the parts that PyTorch's hooks share, and sets them to what the demand asks for."""

from ...agent.contract import Agent, FrameworkAdapter, Nesting
from ...agent.demand import Demand
from ...agent.faults.origins import ARMED_LATE
from ..common.patches import Patches
from . import private
from .batches.trials import SpikeTrials
from .compiler import Around, Compiler
from .gaps import Gaps
from .habits import Habits
from .health import HealthProbe
from .loaders import Loaders
from .models import Models
from .origins.checks import Checks
from .origins.finder import SEVERAL_THREADS, OriginFinder
from .origins.provenance import Provenance
from .origins.tracer import Tracer
from .origins.weights import Weights
from .replay.recorder import Recorder
from .replay.recording import Recording
from .tensors import Tensors

_EDITED = "A value was set in the middle of this step, so the ops before that were not seen."


class Parts:
    """The recorder, the tracer and compilation are each on or off, and `apply` is the one place that decides."""

    def __init__(self, agent: Agent, adapter: FrameworkAdapter, patches: Patches, around_compiled: Around) -> None:
        self.agent, self.adapter, self.nesting = agent, adapter, Nesting()
        self.models = Models(agent)
        self.weights = Weights(self.models)
        provenance = Provenance(self.weights.source)
        self.tracer = self.weights.tracer = Tracer(agent, self.nesting, provenance)
        self.recording = Recording(lambda tensor, entry: provenance.outlived(tensor, entry.name, entry.stack))
        self.compiler, self.loaders = Compiler(agent, patches, around_compiled), Loaders(agent.error_boundary)
        shared = self.models, self.tracer, self.recording, self.compiler
        self.finder = OriginFinder(agent, self.nesting, (*shared, self.loaders))
        self.checks = Checks(agent, adapter, (*shared, self.weights, self.finder))
        self.recorder = Recorder(agent, self.recording, self.checks, self.tracer, self.finder)
        self.tensors = Tensors(agent, self.models.weight_names, self.edited)
        self.health = HealthProbe(agent)
        self.habits = Habits(agent, self.models)
        self.trials = SpikeTrials(agent, self.recording, self.finder)
        self.gaps = Gaps(agent, patches, self._is_inside_call, lambda: self.active_tracer.graph_ran())
        self.is_dormant = False  # Everything is off, and stays so until something is asked for.
        self.is_checking = False  # Without this, the recorder is armed only for Health, or in case of an exception.
        self.applied: Demand | None = None
        self.has_run_model = False

    @property
    def active_tracer(self) -> Tracer:
        return self.finder.replay.tracer if self.finder.replay else self.tracer

    def _is_inside_call(self) -> bool:
        return bool(
            self.nesting.depth
            or self.compiler.is_running
            or self.recorder.running
            or self.finder.replay
            or private.in_backward()
        )

    def sync(self) -> None:
        self.apply(self.agent.demand)

    def follow_demand(self) -> None:
        """This is `sync` for the hooks that run at every step, where nothing but the demand can have changed."""
        if self.agent.demand is not self.applied:
            self.apply(self.agent.demand)

    def apply(self, demand: Demand) -> None:
        """Modes hold for the thread that sets them."""
        tracer, finder, recorder = self.tracer, self.finder, self.recorder
        if (demand.is_quiet and self.is_dormant) or finder.replay:
            return
        if private.in_backward() or private.is_transformed():
            tracer.is_tracing &= demand.until_nan
            return
        self.applied = demand
        self.models.threads.at_thread_end(self._take_modes_off)
        is_checking = demand.until_nan
        if is_checking != self.is_checking or (demand.replayable or demand.samples_health) != recorder.is_armed:
            self._arm(demand)
        if self.needs_eager(demand):
            self.compiler.allow(False)
        if recorder.is_updating:
            is_wanted = self.weights.risk == "risky"
        else:
            is_wanted = finder.traces_ops or bool(
                finder.late_start and (self.compiler.is_off or not self.compiler.exists)
            )
        tracer.is_tracing = is_checking and is_wanted
        tracer.turn(tracer.is_tracing)
        recorder.observer = self.health.call_recorded if demand.samples_health else None
        self.checks.spike_ranks.set_armed(demand.until_spike)
        recorder.sync()
        if is_checking and self.models.has_new_weights:
            self.models.has_new_weights = False
            self.weights.look_at_new()
            self.checks.ranks.set_armed(True)
        self.is_dormant = demand.is_quiet and not (tracer.is_on or self.compiler.is_off)

    def _take_modes_off(self) -> None:
        self.tracer.turn_on_this_thread(False)
        private.set_function_mode(self.recorder, False)

    def claim(self) -> None:
        """This thread trains. A replay would disturb any other that does, so with several none is recorded."""
        if not self.models.threads.are_several:
            self.recorder.claim()
        elif self.recorder.owner is not None and self.recorder.is_armed:
            self.recorder.owner = None
            if self.is_checking and not self.compiler.exists:
                self.finder.trace_from_now_on(SEVERAL_THREADS)

    def _arm(self, demand: Demand) -> None:
        """What was recorded only in case of an exception lacks its losses, so checking starts afresh."""
        is_checking = self.is_checking = demand.until_nan
        self.recorder.is_armed = demand.replayable or demand.samples_health
        self.finder.late_start = ARMED_LATE if is_checking and (self.nesting.depth or self.has_run_model) else ""
        self.checks.ranks.set_armed(is_checking)
        self.checks.forget()
        if not demand.replayable:
            self.loaders.forget()
            self.models.buffers.forget()

    def needs_eager(self, demand: Demand) -> bool:
        return demand.may_pause or demand.decider.follows_lines or (demand.until_nan and self.finder.traces_ops)

    def edited(self) -> None:
        """A replay would not repeat the user's edit, so the rest of the step is traced."""
        if self.recorder.is_armed and not self.finder.traces_ops:
            self.finder.late_start, self.applied = self.finder.late_start or _EDITED, None

    def is_tapping(self) -> bool:
        """A replay gives a stop at a fault its tensors, so they need be kept beforehand only while ops are traced."""
        demand, replay = self.agent.demand, self.finder.replay
        return replay.shows if replay else demand.inspects or (demand.taps and self.tracer.is_tracing)
