"""Hooking the backward pass and the update, and linking each gradient op to its forward op."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent, Gradient, OptimizerCall, Suspect
from ....schema.catalog import TensorInfo
from ...common.identity import IdentityMap
from ...common.patches import Patches
from .. import private
from ..graphs.annotations import TapPoint, annotations_of, context_of
from ..recording.recorder import Recorder
from ..values import components_of, handle_of, inside_function, parts_of, traced_stack, value_of_tensor, variable_of
from .pass_tracker import PassTracker
from .replicas import Replicas
from .tensors import Tensors, is_plain_tensor
from .variables import Variables


class _Attributes(tuple[Any, ...]):
    """An op's attributes that carry the op. The tape hands them to a gradient function, but not always the outputs."""

    op: Any


class Gradients:
    """The reporter of losses, gradients and updates. In a graph that is being traced, it annotates them."""

    def __init__(
        self, agent: Agent, patches: Patches, recorder: Recorder, variables: Variables, passes: PassTracker
    ) -> None:
        self._agent, self._recorder, self._variables, self._passes = agent, recorder, variables, passes
        self._tensors = Tensors(agent, recorder)
        self._replicas = Replicas(agent, patches, recorder.contexts)
        self._unscaled: IdentityMap[Any] = IdentityMap()
        patches.wrap(tf.GradientTape, "gradient", self._tape_gradient)
        patches.wrap(private.Registry, "lookup", self._lookup)
        patches.wrap(private.execution, "record_gradient", self._record_gradient)

    def loss_scaled(self, loss: Any, scaled: Any) -> None:
        if scaled is not loss and is_plain_tensor(scaled) and is_plain_tensor(loss):
            self._unscaled[scaled] = loss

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
        return partial(self._differentiate, found) if self._recorder.journal.is_on or private.tracing_graph() else found

    def _differentiate(self, gradient_function: Callable[..., Any], op: Any, *gradients: Any) -> Any:
        given = list(gradients)
        stands_for = None
        with self._agent.error_boundary:
            forward = op
            if not isinstance(op, tf.Operation):  # A tape hands on only a stand-in for a traced or a recorded op.
                forward = getattr(op.attrs, "op", None) or self._recorder.forward_of(op.attrs)
            if forward:
                self._emit_gradients(forward.outputs, given)
                stands_for = context_of(forward).forward or forward  # A gradient op's gradient stands for the same op.
        with self._recorder.contexts.in_phase("backward", stands_for):
            return gradient_function(op, *given)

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
        agent = self._agent
        weights: dict[int, Any] = {}  # By their places among the sources.
        with agent.error_boundary:
            if not private.is_unobserved():
                variables = enumerate(map(variable_of, tf.nest.flatten(sources)))
                weights = {place: each for place, each in variables if each is not None}
            if weights:  # Else it is part of a loss, such as a gradient penalty.
                self._variables.note_trained(weights.values())
                self._note_losses(target)
        with self._recorder.contexts.in_phase("backward"):
            result = original(tape, target, sources, *args, **kwargs)
        if not weights:
            return result
        flat = tf.nest.flatten(result)
        if len(flat) == len(tf.nest.flatten(sources)):
            gradients = [Gradient("", weight, flat[place]) for place, weight in weights.items()]
            if agent.has_optimizer and not (self._passes.writes.by_hand.lead.is_taken and tf.executing_eagerly()):
                with agent.error_boundary:
                    self._note_computed(gradients)
            else:
                edited = dict(zip(weights, self._to_apply_by_hand(gradients), strict=True))
                result = tf.nest.pack_sequence_as(result, [edited.get(place, each) for place, each in enumerate(flat)])
        if tf.executing_eagerly():
            with agent.error_boundary:
                self._recorder.journal.end_pass(agent.moment)
                agent.backward_ended()
        return result

    def _note_losses(self, target: Any) -> None:
        tensors = self._tensors
        if tf.executing_eagerly():
            self._agent.backward_began()
            self._recorder.health.forward_ended()
        for scaled in filter(is_plain_tensor, tf.nest.flatten(target)):
            loss = scaled if (unscaled := self._unscaled.get(scaled)) is None else unscaled
            if tensors.is_tapping():
                tensors.emit(TensorInfo(tensors.name_call("loss"), "loss", "loss", stack=tensors.stack()), loss)
            if tf.executing_eagerly():
                self._passes.loss_differentiated(loss)

    def _to_apply_by_hand(self, gradients: list[Gradient]) -> list[Any]:
        """Check the gradients of a program that has no optimizer. At a skip it gets zeros, which any code can use."""
        edited, skip = self._checked(gradients, None)
        if skip:
            edited = [_zeros_like(each) if _is_gradient(each) else each for each in edited]
            with self._agent.error_boundary:
                handles = [each.handle for gradient in gradients for each in components_of(gradient.weight)]
                self._recorder.hold_update((parts_of(each)[0] for each in edited if _is_gradient(each)), handles)
        return edited

    def _note_computed(self, gradients: list[Gradient]) -> None:
        """Tell Health of the gradients, so that it can tell a weight in no optimizer from one that gets none."""
        pairs = ((each.weight, each.gradient) for each in gradients if _is_gradient(each.gradient))
        named = [(name, gradient) for weight, gradient in pairs if (name := self._variables.names.get(weight))]
        if graph := private.tracing_graph():
            symbols = tuple(self._tensors.symbol_of(f"{name}.grad", each) for name, each in named)
            annotations_of(graph).add(TapPoint("computed", graph.version, symbols))
        elif tf.executing_eagerly() and self._agent.demand.samples_health:
            for name, gradient in named:
                self._agent.health.computed(name, value_of_tensor(gradient))

    def apply(self, call: OptimizerCall) -> Any:
        agent = self._agent
        edited, skip = self._checked(call.gradients, call)
        result = None
        if not skip:
            with self._recorder.contexts.in_phase("optimizer"):
                result = call.apply(edited)
        if (graph := private.tracing_graph()) and private.is_first_replica():
            with agent.error_boundary:
                annotations_of(graph).end_step(graph.version, call.optimizer)
        elif tf.executing_eagerly() and private.is_first_replica():
            with agent.error_boundary:
                if agent.demand.until_nan:
                    self._passes.check_weights([handle_of(each.weight) for each in call.gradients])
                if not (call.is_accumulating and call.is_accumulating()):
                    agent.update_ended(call.optimizer)
        return result

    def _checked(self, gradients: list[Gradient], call: OptimizerCall | None) -> tuple[list[Any], bool]:
        """Return the gradients to apply, and whether to skip that. Without a `call`, the program applies them."""

        def judge(suspects: list[Suspect], why_no_skip: str) -> bool:
            with self._agent.error_boundary:
                return self._passes.check_gradients(suspects, call, _is_mirrored(), why_no_skip)
            return False

        tensors, suspects = [each.gradient for each in gradients], None
        with self._agent.error_boundary:
            suspects = self._report(gradients, tensors, call)
        return tensors, suspects is not None and self._replicas.agree(suspects, judge)

    def _report(
        self, gradients: list[Gradient], tensors: list[Any], call: OptimizerCall | None
    ) -> list[Suspect] | None:
        """Report the gradients, and return what there is to check, or None in a graph. An edit goes into `tensors`."""
        agent = self._agent
        scale = call.scale if call else None
        weights = tuple(each.name or self._variables.name_of(each.weight) for each in gradients)
        names = [f"{name}.grad" for name in weights]
        given = [(name, each) for name, each in zip(names, tensors, strict=True) if _is_gradient(each)]
        if graph := private.tracing_graph():
            symbols = tuple(self._tensors.symbol_of(name, each) for name, each in given)
            point = TapPoint("gradients", graph.version, symbols, inside_function(traced_stack()), weights=weights)
            point = replace(point, scale=scale, is_first_replica=private.is_first_replica(), is_shared=_is_mirrored())
            if call:
                optimizer = weakref.ref(call.optimizer)
                point = replace(point, role="update", optimizer=optimizer, is_accumulating=call.is_accumulating)
            annotations_of(graph).add(point)
        if not tf.executing_eagerly():
            return None
        if call:
            self._passes.writes.by_hand.optimizer_applied(call.optimizer)
            agent.update_began(call.optimizer)
        if agent.demand.samples_health and private.is_first_replica():
            agent.health.updating(weights, {name: value_of_tensor(each) for name, each in given}, scale)
        if agent.demand.taps and private.is_first_replica():
            agent.gradients_ready(self._tensors.tap_gradients(names, tensors))
        pairs = zip(names, tensors, strict=True)  # A stop may have edited them.
        return [Suspect("gradient", name, parts_of(each)[0]) for name, each in pairs if _is_gradient(each)]


def _zeros_like(gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(tf.zeros_like(gradient.values), gradient.indices, gradient.dense_shape)
    return tf.zeros_like(gradient)


def _is_mirrored() -> bool:
    return bool(tf.distribute.has_strategy() and tf.distribute.get_strategy().num_replicas_in_sync > 1)


def _is_gradient(item: object) -> bool:
    return is_plain_tensor(item) or isinstance(item, tf.IndexedSlices)
