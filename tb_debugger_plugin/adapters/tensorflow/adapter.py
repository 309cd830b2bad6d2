"""This hooks TensorFlow 2. Eager code is tapped as it runs, and a `tf.function` is annotated as it is traced."""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import tensorflow as tf

from ...agent.contract import (
    Agent,
    Derive,
    ExplainsExceptions,
    FailedStep,
    FollowsSteps,
    FrameworkAdapter,
    HasMutableState,
    Job,
    KerasBackend,
    LayerInfo,
    ModelCall,
    Nesting,
    OptimizerCall,
    OriginTrace,
    ReadsVariables,
    ReplayedPass,
    Replays,
    Restorable,
    RunsKeras,
    Suspect,
)
from ...agent.demand import Demand
from ...agent.stacks import current_stack
from ...agent.values import State, Value
from ...schema.catalog import LABELS, Line, TensorInfo
from ...schema.moment import Moment
from ...tensors.dtypes import Array
from ..common.layers import call_layer, watch_info
from ..common.patches import Patches
from . import private, values
from .capture.gradients import Gradients
from .capture.tensors import Tensors, device_of, is_plain_tensor
from .capture.variables import Variables
from .graphs.annotations import TapPoint, annotations_of
from .graphs.runner import Runner
from .graphs.seeded_random import is_seeded
from .origins.datasets import Datasets
from .origins.earlier_state import before_writes
from .origins.finder import OriginFinder
from .origins.journal import Journal, Phases
from .origins.scalars import unused_scalar
from .origins.spike_trials import SpikeTrials

_NOT_IN_GRAPH = (
    "tbdbg.watch({!r}) was given this inside a tf.function: {}. There it can show only variables, and the dense "
    "tensors that the function computes."
)


class TensorFlowAdapter(
    Replays, ReadsVariables, Restorable, RunsKeras, FollowsSteps, HasMutableState, ExplainsExceptions, FrameworkAdapter
):
    """It is the agent's adapter for TensorFlow, and the `KerasBackend` of Keras on TensorFlow."""

    def __init__(self, agent: Agent, patches: Patches) -> None:
        self.nesting, phases = Nesting(), Phases()
        self._agent = agent
        self._journal = Journal(agent, self.nesting, phases)
        self._variables = Variables(agent)
        self._tensors = Tensors(agent, self._journal)
        self._finder = OriginFinder(agent, self._journal, self._variables.handle_names, Datasets(patches))
        self._trials = SpikeTrials(agent, self._journal, self._finder)
        parts = phases, self._journal, self._tensors, self._variables, self._finder
        self._gradients = Gradients(agent, self, patches, parts, self.stack, self.name_call)
        runner = Runner(agent, self, self._journal, self._finder, self._variables.handle_names, self._before_model)
        self._step_ended = False
        patches.wrap(private.AtomicFunction, "call_flat", runner.call_flat)
        patches.wrap(tf.distribute.Strategy, "run", self._run_replicas)
        patches.wrap(threading.Thread, private.THREAD_START, self._start_thread)
        patches.on_undo(lambda: self._journal.turn(False))
        _forget_unannotated_traces()
        self._journal.turn(agent.demand.replayable)

    def _run_replicas(self, original: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
        with self._agent.error_boundary:
            if self._agent.job is None and (task := private.task_of(strategy)):
                self._agent.joined_job(Job(*task), "if the strategy was given timeout_seconds")
            is_distributed = strategy.num_replicas_in_sync > 1
            self._finder.batches.is_shared = is_distributed and len(strategy.extended.worker_devices) > 1
        return original(strategy, *args, **kwargs)

    def _start_thread(self, original: Callable[[Any], None], thread: Any) -> None:
        if self._journal.is_on:
            self._journal.turn(True)
        original(thread)

    def _look_over_batch(self) -> None:
        """The ops since the latest model call may have made a NaN that no update has followed."""
        entries = self._journal.take_new()
        is_unused = len(entries) > 1 if self._step_ended else not self._gradients.has_differentiated
        if is_unused and self._agent.demand.until_nan and (found := unused_scalar(entries)):
            self._agent.faults.nonfinite_seen(self, Suspect("value", "a value that no update used", found[0]), found[1])

    def _before_model(self, call: ModelCall) -> None:
        self._look_over_batch()
        self._gradients.model_called()
        self._agent.model_called(call)
        # A second optimizer may still apply a pass's gradients after its step has ended, so this waits until now.
        if self._step_ended:
            self._journal.start_over()
        elif self._agent.moment.batch is not None:
            self._journal.prune()
        self._step_ended = False

    def apply(self, demand: Demand) -> None:
        self._journal.turn(demand.replayable or demand.taps)
        self._finder.stop_ended()

    @property
    def keras_backend(self) -> KerasBackend:
        return self

    def state(self) -> Iterator[State]:
        return self._variables.state()

    def snapshot_buffers(self) -> None:
        """Copy nothing, since the journal has the earlier value of every variable that a step reads."""

    def roll_back_buffers(self) -> None:
        self._finder.restore()

    def written_weights(self) -> Sequence[Suspect]:
        return self._finder.written_weights()

    def first_nonfinite(self, suspects: Sequence[Suspect]) -> Suspect | None:
        return self._finder.first_nonfinite(suspects)

    def find_origin(self, suspect: Suspect) -> OriginTrace:
        if self._agent.setup.shows_faults:
            self._variables.find_modules()
        return self._finder.find_origin(suspect)

    def trace_failure(self, error: BaseException) -> OriginTrace | None:
        return self._finder.trace_failure(error)

    def failed_step(self, error: BaseException) -> FailedStep | None:
        self._variables.find_modules()
        return self._finder.failed_step(error)

    def replay_pass(self, measure: Literal["loss", "gradient_norm"]) -> ReplayedPass:
        if self._agent.setup.shows_faults:
            self._variables.find_modules()
        return self._trials.replay_pass(measure)

    def keep_batch(self, most_bytes: int) -> object | None:
        return self._trials.keep_batch(most_bytes)

    def state_before_step(self) -> Mapping[str, Value]:
        return self.before_step(dict(self._variables.listed()))

    def settings(self) -> Mapping[str, Any]:
        return {"tensorflow.modules": modules} if (modules := self._variables.modules()) else {}

    def before_step(self, variables: Mapping[str, Any]) -> dict[str, Value]:
        """It goes back only to the failing pass, since that may have used what an earlier pass of the step wrote."""
        earlier = before_writes(self._journal.since_guilty_pass())
        handles = {name: id(values.components_of(each)[0].handle) for name, each in variables.items()}
        return {name: values.TensorValue(earlier[key]) for name, key in handles.items() if key in earlier}

    def seed_before(self, state: Any, moment: Moment) -> Array | None:
        return self._finder.batches.seeds.get(id(values.components_of(self._variables.variable_of(state))[0].handle))

    def name_of_weight(self, weight: Any) -> str:
        return self._variables.name_of(weight)

    def program_ended(self) -> None:
        self._look_over_batch()

    def step_ended(self) -> None:
        if self._step_ended:  # No model was called in it.
            self._journal.start_over()
        self._journal.turn(self._journal.is_on or self._agent.demand.until_nan)
        self._step_ended = True
        self._journal.note_step_end()

    def is_tensor(self, item: object) -> bool:
        return is_plain_tensor(item)

    def is_untouchable(self) -> bool:
        """In a TensorFlow 1 graph, which is the stock client's."""
        return not tf.executing_eagerly() and private.tracing_graph() is None

    def is_tapping(self) -> bool:
        return self._agent.demand.taps or not tf.executing_eagerly()

    def stack(self) -> tuple[Line, ...]:
        if not tf.executing_eagerly():
            return values.traced_stack()
        return current_stack() if self._agent.demand.lists else ()

    def layer_changed(self) -> None:
        self._gradients.note_setting()

    def name_call(self, layer: str) -> str:
        graph = private.tracing_graph()
        return annotations_of(graph).calls.name(layer) if graph else self._agent.name_call(layer)

    def records_gradients(self) -> bool:
        return private.is_recording()

    def model_called(self, call: ModelCall) -> None:
        if graph := private.tracing_graph():
            annotations_of(graph).points.append(TapPoint("model", graph.version, model=call.model))
        elif not private.replica_number(tf.distribute.get_replica_context()):
            self._before_model(call)

    def add_buffers(self, source: Callable[[], Iterable[Any]]) -> None:
        """The journal has the earlier value of every variable that a step reads, so it needs no list."""

    def announce(self, infos: Iterable[TensorInfo]) -> None:
        """A graph's tensors are listed when it is about to run, with their shapes."""
        if tf.executing_eagerly():
            self._agent.listing.announce(infos)

    def emit(self, info: TensorInfo, tensor: Any, arguments: Sequence[Any]) -> Any:
        tensor = self._tensors.emit(info, tensor)
        if self._agent.demand.samples_health and info.kind in ("input", "activation") and tf.executing_eagerly():
            self._agent.health.output(info.name, values.TensorValue(tensor))
        return tensor

    def emit_derived(self, info: TensorInfo, tensors: Mapping[str, Any], derive: Derive) -> None:
        self._tensors.emit_derived(info, tensors, derive)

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

    def name_weight(self, weight: Any, name: str) -> None:
        self._variables.name(weight, name)

    def device_of(self, weight: Any) -> str:
        return device_of(weight)

    def overwrite(self, weight: Any, array: Array) -> None:
        values.overwrite(weight, array)

    def call_keras_layer(self, layer: Any, info: LayerInfo, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._journal.is_on and info.is_model and not self.nesting.depth and tf.executing_eagerly():
            run = partial(self._call_model, info.input_name, run)
        return call_layer(self._agent, self, info, run, args, kwargs)

    def _call_model(self, input_name: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The model's call has been reported by now, so the moment is this batch's."""
        with self._agent.error_boundary:
            self._journal.given.note(self._agent.moment, input_name, args, kwargs)
        return run(*args, **kwargs)

    def _note_targets(
        self, y_true: Any = None, y_pred: Any = None, sample_weight: Any = None, *_: Any, **__: Any
    ) -> None:
        """Sample weights are `labels.1`, unless the labels have several parts and so may have taken that name."""
        known = self._agent.listing.known(LABELS)
        if known and known.kind != "labels":  # The program has a tensor of that name itself.
            return
        weights = f"{LABELS}.sample_weight" if tf.nest.is_nested(y_true) else f"{LABELS}.1"
        if self._journal.is_on and tf.executing_eagerly():
            self._journal.given.note(self._agent.moment, LABELS, (y_true,), {})
            self._journal.given.note(self._agent.moment, weights, (sample_weight,), {})
        if self.is_tapping():
            name = self.name_call(weights)
            if is_plain_tensor(sample_weight):
                self._tensors.emit(TensorInfo(name, "labels", "labels", stack=self.stack()), sample_weight)

    def call_keras_loss(self, loss: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._agent.error_boundary:
            self._note_targets(*args, **kwargs)
        result = run(*args, **kwargs)
        if (graph := private.tracing_graph()) and is_plain_tensor(result):
            annotations_of(graph).losses.append(result)
        return result

    def loss_scaled(self, loss: Any, scaled: Any) -> None:
        if scaled is not loss and is_plain_tensor(scaled) and is_plain_tensor(loss):
            self._gradients.unscaled[scaled] = loss

    def apply_gradients(self, call: OptimizerCall) -> Any:
        return self._gradients.apply(call)

    def watch(self, name: str, tensor: Any) -> bool:
        if private.tracing_graph():
            self._watch_in_graph(name, tensor)
            return True
        if not (isinstance(tensor, private.EagerTensor) and is_plain_tensor(tensor)) or self.is_untouchable():
            return False
        self._agent.before_watch(name)
        self._tensors.emit(watch_info(self._agent, name, current_stack), tensor)
        return True

    def _watch_in_graph(self, name: str, tensor: Any) -> None:
        variable = Variables.variable_of(tensor)
        if variable is not None and _is_readable_here(variable):
            tensor = tf.convert_to_tensor(tensor)
        if tf.is_symbolic_tensor(tensor) and is_plain_tensor(tensor) and private.is_in_scope(tensor):
            self._tensors.emit(watch_info(self._agent, name, self.stack), tensor)
        else:
            kind = f"{tensor.dtype.name} tensor" if isinstance(tensor, tf.Tensor) else type(tensor).__name__
            self._agent.listing.notice(f"watch {name}", _NOT_IN_GRAPH.format(name, kind))

    def defer(self, request: Literal["breakpoint", "step"]) -> bool:
        if graph := private.tracing_graph():
            stack = values.inside_function(values.traced_stack())
            annotations_of(graph).points.append(TapPoint(request, graph.version, stack=stack))
        return graph is not None


def _is_readable_here(variable: Any) -> bool:
    """A variable of a TensorFlow 1 graph is not, and reading one would spoil the function that is being traced."""
    handle = getattr(values.components_of(variable)[0], "handle", None)
    return handle is not None and (not tf.is_symbolic_tensor(handle) or private.is_in_scope(handle))


def _forget_unannotated_traces() -> None:
    """A model traced before attaching is traced once more, unless that would restart its random draws."""
    for function in [each for each in gc.get_objects() if issubclass(type(each), private.PolymorphicFunction)]:
        graphs = [graph for graph in private.traces_of(function) if graph.trainable_variables]
        is_unannotated = any(not annotations_of(graph).points for graph in graphs)
        if is_unannotated and not any(is_seeded(op.node_def) for graph in graphs for op in graph.get_operations()):
            private.forget_traces(function)
