"""Hooks TensorFlow 2: eager code is tapped as it runs, and a `tf.function` is annotated as it is traced."""

import gc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import tensorflow as tf

from ...agent.faults.election import Job
from ...agent.session import Session
from ...agent.stacks import current_stack
from ...agent.steps import Calls
from ...schema.catalog import Line, TensorInfo
from ...tensors.dtypes import Array
from ..layers import Gradient, Nesting
from ..patches import Patches
from . import private, values
from .capture.gradients import Gradients
from .capture.tensors import Tensors, device_of, is_plain_tensor
from .capture.variables import Variables
from .graphs.annotations import Mark, notes_of
from .graphs.runner import Runner
from .graphs.seeded_random import is_seeded
from .origins.finder import Guard
from .origins.journal import Journal, Phases


class TensorFlowAdapter:
    def __init__(self, session: Session, patches: Patches) -> None:
        self.nesting, phases = Nesting(), Phases()
        self._session = session
        self._journal = Journal(session, self.nesting, phases)
        self._variables = Variables(session)
        self._tensors = Tensors(session, self._journal)
        self._guard = Guard(session, self._journal, self._variables.handle_names)
        parts = phases, self._journal, self._tensors, self._variables, self._guard
        self._gradients = Gradients(session, patches, parts, self.stack, lambda name: self.calls().name(name))
        runner = Runner(session, self._journal, self._guard, self._variables.handle_names, self._before_model)
        self._step_ended = False
        patches.wrap(private.AtomicFunction, "call_flat", runner.call_flat)
        patches.wrap(tf.distribute.Strategy, "run", self._run_replicas)
        patches.on_undo(lambda: self._journal.turn(False))
        session.state_sources.append(self._variables.state)
        session.at_step_end.append(self._end_step)
        _forget_unmarked_traces()
        self._journal.turn(session.guard)

    def _run_replicas(self, original: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
        with self._session.shield:
            if self._session.job is None and (task := private.task_of(strategy)):
                self._session.join(Job(*task), "if the strategy was given timeout_seconds")
        return original(strategy, *args, **kwargs)

    def _before_model(self, records_gradients: bool) -> None:
        def prepare() -> None:
            # A second optimizer may still apply this pass's gradients after the step has ended.
            if self._step_ended:
                self._journal.start_over()
            elif not records_gradients and not self.nesting.depth and self._session.has_run_model:
                self._journal.prune()
            self._step_ended = False
            self._journal.turn(self._session.guard or self._session.is_active)

        self._guard.check_hand_updates()
        self._session.model_called(records_gradients, prepare)

    def _end_step(self) -> None:
        self._guard.before_update([])
        if self._step_ended:  # No model was called in it.
            self._journal.start_over()
        self._journal.turn(self._journal.is_on or self._session.guard)
        self._step_ended = True
        self._journal.mark_step_end()

    def is_tensor(self, item: object) -> bool:
        return is_plain_tensor(item)

    def is_untouchable(self) -> bool:
        """In a TensorFlow 1 graph, which is the stock client's."""
        return not tf.executing_eagerly() and private.tracing_graph() is None

    def is_tapping(self) -> bool:
        return self._session.is_active or not tf.executing_eagerly()

    def stack(self) -> tuple[Line, ...]:
        if not tf.executing_eagerly():
            return values.lines_of(private.source_mapped_stack())
        return current_stack() if self._session.is_listing else ()

    def layer_changed(self) -> None:
        self._gradients.note_setting()

    def calls(self) -> Calls:
        graph = private.tracing_graph()
        return notes_of(graph).calls if graph else self._session.calls

    def model_called(self) -> None:
        if graph := private.tracing_graph():
            notes_of(graph).marks.append(Mark("model", graph.version))
        elif not private.replica_number(tf.distribute.get_replica_context()):
            self._before_model(private.is_recording())

    def announce(self, infos: Iterable[TensorInfo]) -> None:
        """A graph's tensors are listed when it is about to run, with their shapes."""
        if tf.executing_eagerly():
            self._session.reporter.announce(infos)

    def emit(self, info: TensorInfo, tensor: Any, arguments: Sequence[Any]) -> Any:
        return self._tensors.emit(info, tensor)

    def name_weight(self, weight: Any, name: str) -> None:
        self._variables.name(weight, name)

    def device_of(self, weight: Any) -> str:
        return device_of(weight)

    def overwrite(self, weight: Any, array: Array) -> None:
        values.overwrite(weight, array)

    def loss_scaled(self, loss: Any, scaled: Any) -> None:
        if scaled is not loss and is_plain_tensor(scaled) and is_plain_tensor(loss):
            self._gradients.unscaled[scaled] = loss

    def apply_gradients(
        self,
        optimizer: Any,
        gradients: list[Gradient],
        scale: Callable[[], float] | None,
        apply: Callable[[list[Any]], Any],
    ) -> Any:
        return self._gradients.apply(optimizer, gradients, scale, apply)

    def watch(self, name: str, tensor: Any) -> bool:
        """Whether it was this adapter's to watch."""
        is_tracing = private.tracing_graph() is not None
        if is_tracing and Variables.variable_of(tensor) is not None:
            tensor = tf.convert_to_tensor(tensor)
        if not is_plain_tensor(tensor) or self.is_untouchable():
            return is_tracing
        if not is_tracing:
            self._session.before_watch(name)
        self._tensors.emit(self._session.watch_info(name, self.stack if is_tracing else current_stack), tensor)
        return True

    def mark_request(self, role: Literal["breakpoint", "step"]) -> bool:
        """Whether a graph is being traced, which then does it each time it runs."""
        if graph := private.tracing_graph():
            notes_of(graph).marks.append(Mark(role, graph.version, stack=self.stack()))
        return graph is not None


def _forget_unmarked_traces() -> None:
    """A model traced before attaching is traced once more, unless that would restart its random draws."""
    for function in [each for each in gc.get_objects() if issubclass(type(each), private.PolymorphicFunction)]:
        graphs = [graph for graph in private.traces_of(function) if graph.trainable_variables]
        is_unmarked = any(not notes_of(graph).marks for graph in graphs)
        if is_unmarked and not any(is_seeded(op.node_def) for graph in graphs for op in graph.get_operations()):
            private.forget_traces(function)
