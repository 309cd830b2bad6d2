"""This hooks the backward pass and the update, and links each gradient op to its forward op."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent, FrameworkAdapter, Gradient, OptimizerCall, Suspect, Update
from ....schema.catalog import Line, TensorInfo
from ...common.identity import IdentityMap
from ...common.patches import Patches
from .. import private
from ..graphs.annotations import TapPoint, annotations_of
from ..optimizers import eager_numbers
from ..origins.entries import flaws_of
from ..origins.finder import OriginFinder
from ..origins.journal import Journal, Phases
from ..values import components_of, inside_function, parts_of, traced_stack, value_of_tensor
from .tensors import Tensors, is_plain_tensor, slot_of
from .variables import Variables

_MOST_LOSSES = 4096


class _Attributes(tuple[Any, ...]):
    """These attributes carry their op. The tape hands them to a gradient function, but not always the outputs."""

    op: Any


class Gradients:
    """It reports losses, gradients and updates, or annotates them in a graph that is being traced."""

    def __init__(
        self,
        agent: Agent,
        adapter: FrameworkAdapter,
        patches: Patches,
        parts: tuple[Phases, Journal, Tensors, Variables, OriginFinder],
        stack: Callable[[], tuple[Line, ...]],
        name_call: Callable[[str], str],
    ) -> None:
        self._agent, self._adapter, self._stack, self._name_call = agent, adapter, stack, name_call
        self._phases, self._journal, self._tensors, self._variables, self._finder = parts
        self.unscaled: IdentityMap[Any] = IdentityMap()
        self.has_differentiated = False  # A loss has been differentiated since the latest model call.
        self._losses: list[Any] = []  # These are the eager ones since the latest update.
        self._earlier_losses = 0  # This many of them belong to earlier batches.
        patches.wrap(tf.GradientTape, "gradient", self._tape_gradient)
        patches.wrap(private.Registry, "lookup", self._lookup)
        patches.wrap(private.execution, "record_gradient", self._record_gradient)

    def model_called(self) -> None:
        self.has_differentiated, self._earlier_losses = False, len(self._losses)

    def _set_aside_skipped(self, gradients: list[Suspect]) -> list[Any]:
        """Gives the update's losses. The program has skipped an earlier batch's bad one if the gradients are finite."""
        losses, count, self._losses, self._earlier_losses = self._losses, self._earlier_losses, [], 0
        skipped = [each for each in losses[:count] if flaws_of(each)]
        if skipped and self._adapter.first_nonfinite(gradients) is None:
            self._agent.faults.gradients_dropped(self._adapter)
            for loss in skipped:
                self._agent.faults.nonfinite_seen(self._adapter, Suspect("value", "loss", loss), "a skipped batch")
            for loss in losses[count:]:
                self._agent.faults.loss_computed(self._adapter, loss)
            return losses[count:]
        return losses

    def note_setting(self) -> None:
        if graph := private.tracing_graph():
            annotations_of(graph).enter(graph.version, self._journal.setting())

    @contextmanager
    def _in(self, **changes: Any) -> Iterator[None]:
        outer = self._phases.setting
        self._phases.setting = outer._replace(**changes)
        self.note_setting()
        try:
            yield
        finally:
            self._phases.setting = outer
            self.note_setting()

    def _record_gradient(
        self, original: Callable[..., None], kind: str, inputs: Any, attributes: Any, outputs: Any
    ) -> None:
        if attributes is not None and len(outputs) and tf.is_symbolic_tensor(outputs[0]):
            attributes = _Attributes(attributes)
            attributes.op = outputs[0].op
        original(kind, inputs, attributes, outputs)

    def _lookup(self, original: Callable[..., Any], registry: Any, name: str) -> Any:
        found = original(registry, name)
        if registry is not private.gradient_registry or found is None:
            return found
        return partial(self._differentiate, found) if self._journal.is_on or private.tracing_graph() else found

    def _differentiate(self, gradient_function: Callable[..., Any], op: Any, *gradients: Any) -> Any:
        given, stands_for = list(gradients), self._phases.setting.forward
        with self._agent.error_boundary:
            if forward := self._forward_of(op):
                self._emit_gradients(forward.outputs, given)
                setting = (
                    annotations_of(forward.graph).setting_of(forward)
                    if isinstance(forward, tf.Operation)
                    else forward.setting
                )
                stands_for = setting.forward or forward  # The gradient of a gradient op stands for the same op.
        with self._in(phase="backward", forward=stands_for):
            return gradient_function(op, *given)

    def _forward_of(self, op: Any) -> Any:
        """A graph's op, or the journal's. A tape hands its gradient functions only a stand-in."""
        if isinstance(op, tf.Operation):
            return op
        return getattr(op.attrs, "op", None) or self._journal.forward_of(op.attrs)

    def _emit_gradients(self, outputs: Any, gradients: list[Any]) -> None:
        if not (self._agent.demand.taps or private.tracing_graph()):
            return
        for place, output in enumerate(outputs[: len(gradients)]):
            for info in reversed(self._tensors.infos_of(output) if is_plain_tensor(gradients[place]) else []):
                if info.kind in ("activation", "watch"):
                    gradients[place] = self._tensors.emit(info.of_gradient(), gradients[place])

    def _tape_gradient(
        self, original: Callable[..., Any], tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        agent, weights = self._agent, []
        with agent.error_boundary:
            if not private.is_unobserved():
                weights = [self._variables.variable_of(each) for each in tf.nest.flatten(sources)]
            if any(each is not None for each in weights):  # Else it is part of a loss, such as a gradient penalty.
                self._note_losses(target)
        with self._in(phase="backward"):
            result = original(tape, target, sources, *args, **kwargs)
        with agent.error_boundary:
            if any(each is not None for each in weights):
                result = self._after_backward(weights, result)
                if tf.executing_eagerly():
                    self._journal.note_pass_end()
                    agent.backward_ended()
        return result

    def _note_losses(self, target: Any) -> None:
        agent = self._agent
        if tf.executing_eagerly():
            agent.backward_began()
            self._journal.show_activations()
        for scaled in filter(is_plain_tensor, tf.nest.flatten(target)):
            loss = scaled if (unscaled := self.unscaled.get(scaled)) is None else unscaled
            if agent.demand.taps or not tf.executing_eagerly():
                self._tensors.emit(TensorInfo(self._name_call("loss"), "loss", "loss", stack=self._stack()), loss)
            if tf.executing_eagerly():
                agent.faults.loss_computed(self._adapter, loss)
                self.has_differentiated = True
                self._journal.losses += [loss] if agent.demand.until_spike else []
                self._losses = [*self._losses[-_MOST_LOSSES:], loss] if agent.demand.until_nan else []

    def _after_backward(self, weights: list[Any], result: Any) -> Any:
        """Without an optimizer the program applies these itself, so this is the last chance. Skipping zeroes them."""
        flat = tf.nest.flatten(result)
        if len(flat) != len(weights):
            return result
        places = [place for place, each in enumerate(weights) if each is not None]
        if self._agent.has_optimizer:
            self._note_computed([(weights[place], flat[place]) for place in places if _is_gradient(flat[place])])
            return result
        gradients = [Gradient("", weights[place], flat[place]) for place in places]
        edited, skip = self._before_update(gradients, None)
        for place, gradient in zip(places, edited, strict=True):
            flat[place] = tf.zeros_like(gradient) if skip and gradient is not None else gradient
        return tf.nest.pack_sequence_as(result, flat)

    def _note_computed(self, pairs: list[tuple[Any, Any]]) -> None:
        """So that Health can tell a weight that no optimizer is given from one that gets no gradient."""
        named = [(name, gradient) for weight, gradient in pairs if (name := self._variables.names.get(weight))]
        if graph := private.tracing_graph():
            slots = tuple(slot_of(self._tensors.weight_gradient_info(f"{name}.grad"), each) for name, each in named)
            annotations_of(graph).points.append(TapPoint("computed", graph.version, slots))
        elif tf.executing_eagerly() and self._agent.demand.samples_health:
            for name, gradient in named:
                self._agent.health.computed(name, value_of_tensor(gradient))

    def apply(self, call: OptimizerCall) -> Any:
        agent, result = self._agent, None
        edited, skip = [each.gradient for each in call.gradients], False
        with agent.error_boundary:
            edited, skip = self._before_update(call.gradients, call)
        if skip and _is_mirrored():  # The other replicas wait for this one at their merge, so it adds nothing to it.
            edited, skip = [None if each is None else tf.zeros_like(each) for each in edited], False
        if not skip:
            with self._in(phase="optimizer"):
                result = call.apply(edited)
        if tf.executing_eagerly() and _is_first_replica():
            with agent.error_boundary:
                if agent.demand.until_nan:
                    handles = [components_of(each.weight)[0].handle for each in call.gradients]
                    agent.faults.check(self._adapter, Update(weights=self._finder.updated_weights(handles)))
                if not (call.is_accumulating and call.is_accumulating()):
                    agent.update_ended(call.optimizer)
        return result

    def _before_update(self, gradients: list[Gradient], call: OptimizerCall | None) -> tuple[list[Any], bool]:
        """Gives the gradients to apply, and whether to skip that. Without a `call`, the program applies them."""
        agent, tensors = self._agent, [each.gradient for each in gradients]
        scale = call.scale if call else None
        weights = tuple(each.name or self._variables.name_of(each.weight) for each in gradients)
        names = [f"{name}.grad" for name in weights]
        given = [(name, each) for name, each in zip(names, tensors, strict=True) if _is_gradient(each)]
        if graph := private.tracing_graph():
            slots = tuple(slot_of(self._tensors.weight_gradient_info(name), each) for name, each in given)
            point = TapPoint("gradients", graph.version, slots, inside_function(traced_stack()), None, weights)
            point = replace(point, is_first_replica=_is_first_replica(), is_shared=_is_mirrored())
            if call:
                optimizer, is_accumulating = weakref.ref(call.optimizer), call.is_accumulating
                point = replace(point, role="update", optimizer=optimizer, scale=scale, is_accumulating=is_accumulating)
            annotations_of(graph).points.append(point)
        if not tf.executing_eagerly():
            return tensors, False
        if call:
            agent.update_began(call.optimizer)
        if agent.demand.samples_health and _is_first_replica():
            agent.health.updating(weights, {name: value_of_tensor(each) for name, each in given}, scale)
        if agent.demand.taps and _is_first_replica():
            agent.gradients_ready(self._tensors.tap_gradients(names, tensors))
        pairs = zip(names, tensors, strict=True)
        suspects = [Suspect("gradient", name, parts_of(each)[0]) for name, each in pairs if _is_gradient(each)]
        losses, update = self._set_aside_skipped(suspects), Update(suspects, scale=scale)
        if agent.demand.until_nan and suspects:
            loss, norm, rate = eager_numbers(call and call.optimizer, losses, [each.tensor for each in suspects])
            self._journal.gradients = [each.tensor for each in suspects]
            if math.isfinite(norm):  # Then so is every gradient, and none need be read again.
                suspects = [each._replace(tensor=None) for each in suspects]
            is_whole = not (_is_mirrored() or (call and call.is_accumulating))
            update = Update(suspects, scale=scale, loss=loss, norm=norm if is_whole else None, learning_rate=rate)
        try:
            return tensors, agent.faults.check(self._adapter, update)
        finally:
            self._journal.losses, self._journal.gradients = [], []


def _is_mirrored() -> bool:
    return bool(tf.distribute.has_strategy() and tf.distribute.get_strategy().num_replicas_in_sync > 1)


def _is_gradient(item: object) -> bool:
    return is_plain_tensor(item) or isinstance(item, tf.IndexedSlices)


def _is_first_replica() -> bool:
    return not private.replica_number(tf.distribute.get_replica_context())
