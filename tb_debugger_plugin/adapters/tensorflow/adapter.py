"""The contract's operations for TensorFlow, each handed on to the part that owns the state."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import tensorflow as tf

from ...agent import contract
from ...agent.contract import Agent, Suspect
from ...agent.demand import Demand
from ...agent.faults.nonfinite import replays
from ...agent.faults.nonfinite.origins import TracedOp
from ...agent.values import State, Value
from ..common.identity import existing
from ..common.patches import Patches
from ..common.variable_lives import audit_saves
from . import private, values
from .capture.gradients import Gradients
from .capture.keras_backend import TensorFlowBackend
from .capture.loads import watch_restores
from .capture.pass_tracker import PassTracker
from .capture.variables import Variables
from .experiments.passes import Experiments
from .graphs.annotations import TapPoint, annotations_of
from .graphs.functions import is_seeded
from .graphs.runner import Runner
from .recording.recorder import Recorder
from .replay.datasets import DatasetSearch
from .replay.failed_call import failed_step
from .replay.origin_finder import OriginFinder
from .replay.pass_finder import PassFinder
from .rollback import roll_back_step


class TensorFlowAdapter(
    contract.Replays,
    contract.OffersExperiments,
    contract.HasMutableState,
    contract.FollowsSteps,
    contract.ExplainsExceptions,
    contract.ReadsVariables,
    contract.Restorable,
    contract.RunsKeras,
    contract.FindsModels,
    contract.TracesState,
):
    """The agent's adapter for TensorFlow. Whatever it runs to explain a fault is unobserved."""

    def __init__(self, agent: Agent, patches: Patches) -> None:
        self._agent = agent
        recorder = self._recorder = Recorder(agent)
        journal = self._journal = recorder.journal
        variables = self._variables = Variables(agent, patches)
        tracker = self._tracker = PassTracker(agent, self, journal, variables)
        self._passes = PassFinder(agent, recorder, variables)
        self._experiments = Experiments(agent, recorder, variables, self._passes)
        datasets = DatasetSearch(agent, patches)
        self._origins = OriginFinder(agent, recorder, variables, tracker.writes, self._passes, datasets)
        tracker.writes.trace = self._origins.trace_writes
        gradients = Gradients(agent, patches, recorder, variables, tracker)
        self._backend = TensorFlowBackend(agent, recorder, variables, tracker, gradients)
        runner = self._runner = Runner(agent, self, recorder, variables, tracker)
        patches.on_undo(runner.close)
        patches.wrap(private.AtomicFunction, "call_flat", runner.call_flat)
        patches.wrap(tf.distribute.Strategy, "run", self._run_replicas)
        patches.wrap(threading.Thread, private.THREAD_START, self._start_thread)
        saves = (tf.train.Checkpoint, "save"), (tf.train.Checkpoint, "write"), (tf.train.CheckpointManager, "save")
        audit_saves(agent, patches, tf.executing_eagerly, *saves, (tf.saved_model, "save"))
        watch_restores(agent, patches)
        patches.on_undo(recorder.close)
        _forget_unannotated_traces()
        recorder.turn(agent.demand.replayable)

    def _run_replicas(self, original: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
        with self._agent.error_boundary:
            self._runner.workers.strategy_ran(strategy)
            self._passes.strategy_ran(strategy.num_replicas_in_sync > 1 and len(strategy.extended.worker_devices) > 1)
        return original(strategy, *args, **kwargs)

    def _start_thread(self, original: Callable[[Any], None], thread: Any) -> None:
        if self._journal.is_on:
            with self._agent.error_boundary:
                self._recorder.turn(True)
        original(thread)

    @property
    def keras_backend(self) -> contract.KerasBackend:
        return self._backend

    def apply(self, demand: Demand) -> None:
        if (is_wanted := demand.replayable or demand.taps) and not self._journal.is_on:
            self._journal.note_late_start()
        self._recorder.turn(is_wanted)
        replays.tell_overflow(self._agent, False)

    def step_ended(self) -> None:
        self._journal.end_step()
        self._recorder.turn(self._journal.is_on or self._agent.demand.until_nan)

    def program_ended(self) -> None:
        self._tracker.review()
        self._tracker.writes.check_weights()

    def state(self) -> Iterator[State]:
        return self._variables.state()

    def unlisted_state(self) -> Iterator[State]:
        return self._variables.unlisted_state()

    def trace_state(self, item: State) -> TracedOp | None:
        handle = value.handle() if isinstance(value := item.read(), values.VariableValue) else None
        return None if handle is None else self._tracker.writes.origin_of(handle)

    def state_before_step(self) -> Mapping[str, Value]:
        return self._backend.values_before(dict(self._variables.listed()))

    def settings(self) -> Mapping[str, Any]:
        return {"tensorflow.modules": modules} if (modules := self._variables.modules()) else {}

    def snapshot_buffers(self) -> None:
        """Copy nothing, since the journal has the earlier value of every variable that a step reads."""

    def roll_back_buffers(self) -> None:
        roll_back_step(self._journal, self._variables, self._passes.is_shared)

    def written_weights(self) -> Sequence[Suspect]:
        return self._tracker.writes.take_weights() if self._journal.written else ()

    def first_nonfinite(self, suspects: Sequence[Suspect]) -> Suspect | None:
        for suspect in suspects:
            if suspect.tensor.spoiled() is not None if suspect.kind == "weight" else values.flaws_of(suspect.tensor):
                return suspect
        return None

    def find_origin(self, suspect: Suspect) -> contract.OriginTrace:
        if self._agent.setup.shows_faults:
            self._variables.find_modules()
        with private.unobserved():
            return self._origins.find_origin(suspect)

    def trace_failure(self, error: BaseException) -> contract.OriginTrace | None:
        with private.unobserved():
            return self._origins.trace_failure(error)

    def failed_step(self, error: BaseException) -> contract.FailedStep | None:
        self._variables.find_modules()
        with private.unobserved():
            return failed_step(error, self._journal, self._passes, self._agent.setup)

    def replay_pass(self, measure: contract.Measure) -> contract.ReplayedPass:
        if self._agent.setup.shows_faults:
            self._variables.find_modules()
        with private.unobserved():
            return self._passes.highest_pass(measure)

    def latest_pass(self) -> contract.RecordedPass | None:
        return self._passes.latest_pass()

    def trained_pass(self) -> contract.TrainedPass:
        return self._experiments.trained_pass()

    def evaluation_passes(self) -> Sequence[contract.ForwardPass]:
        return self._experiments.evaluation_passes()

    def peek(self, item: Any) -> Value | str | None:
        if not issubclass(type(item), (tf.Tensor, tf.Variable, tf.IndexedSlices, tf.SparseTensor)):
            return None
        if tf.is_symbolic_tensor(item):
            return f"a symbol for {item.dtype.name} {item.shape.as_list() if item.shape else ''}".strip()
        try:
            return values.value_of_tensor(item)
        except ValueError as error:
            return str(error)

    def runs_eagerly(self) -> bool:
        return private.tracing_graph() is None and not private.is_unobserved()

    def watch(self, name: str, tensor: Any) -> bool:
        return self._backend.watch(name, tensor)

    def defer(self, request: Literal["breakpoint", "step"]) -> bool:
        if graph := private.tracing_graph():
            stack = values.inside_function(values.traced_stack())
            annotations_of(graph).add(TapPoint(request, graph.version, stack=stack))
            if request == "step":
                annotations_of(graph).end_step(graph.version, None)
        return graph is not None


def _forget_unannotated_traces() -> None:
    """Have each model that was traced before attaching traced again, unless that would restart its random draws."""
    for function in existing(private.PolymorphicFunction):
        graphs = [graph for graph in private.traces_of(function) if graph.trainable_variables]
        is_unannotated = any(not annotations_of(graph).points for graph in graphs)
        if is_unannotated and not any(is_seeded(op.node_def) for graph in graphs for op in graph.get_operations()):
            private.forget_traces(function)
