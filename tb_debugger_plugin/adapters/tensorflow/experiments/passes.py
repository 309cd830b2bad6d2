"""Offering the agent a step's last pass, and its Keras models in evaluation, to be run op by op."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from ....agent.containers import leaves, mapped
from ....agent.contract import Agent, CannotRun, ForwardPass, TrainedPass
from .. import private
from ..capture.tensors import is_plain_tensor
from ..capture.variables import Variables
from ..graphs.annotations import PLAIN
from ..graphs.functions import function_of, is_random
from ..graphs.interpreter import Scope
from ..recording.recorder import Recorder
from ..recording.records import RecordedCall, RecordedOp
from ..replay.pass_finder import PassFinder
from ..replay.training_passes import TrainingPass
from ..values import TensorValue
from .forward import Inside, RecordedForward, computed_again

_AS_LOSSES_DO = ("Softmax", "Sigmoid")
_MOST_AXES = 5  # Eager code makes tensors of shapes and axes, which look like a very small batch.


class Experiments:
    """The source of those passes. It reads the journal, so it must be asked while the update is checked."""

    def __init__(self, agent: Agent, recorder: Recorder, variables: Variables, passes: PassFinder) -> None:
        self._agent, self._recorder, self._variables, self._passes = agent, recorder, variables, passes

    def _latest(self) -> TrainingPass:
        if self._passes.is_shared:
            raise CannotRun("the batch is shared out among several replicas")
        if self._recorder.journal.has_missed_start:
            raise CannotRun("the start of its step was not recorded")
        for call in self._passes.pass_with(None, {}).calls:  # `steps_per_execution` hands a batch over as an optional.
            nodes = (each for each in call.function.nodes if each.op == "OptionalGetValue" and call.context == PLAIN)
            keys = [key for node in nodes for key in Scope().keys(call.function, node)]
            call.add_exports(dict(zip(keys, computed_again(call, keys), strict=True)))
        return self._passes.pass_with(None, {})

    def trained_pass(self) -> TrainedPass:
        with private.unobserved():
            found = self._latest()
            if not (losses := found.own(self._recorder.journal.differentiated)):
                raise CannotRun("the ops that computed the loss were not recorded")
            is_even = not found.why_no_example
            batch = _batch_of(found) if is_even else list(found.sources.values())
            forward = RecordedForward(found.records, [*losses, *_bypassed(found)], batch, self._variables.is_weight)
            is_keras = bool(found.named) or any("model" in each.function.roles for each in found.calls)
            return TrainedPass(forward, [TensorValue(each).numpy() for each in batch if is_even], is_keras)

    def evaluation_passes(self) -> Sequence[ForwardPass]:
        with private.unobserved():
            calls = {id(each[0]): each for each in self._model_calls(self._latest()) if each[0] is not None}
            if not calls:
                raise CannotRun("only a Keras model that is called on a batch has an evaluation mode")
            return [self._evaluation(*each) for each in calls.values()]

    def _model_calls(self, found: TrainingPass) -> Iterator[tuple[Any, Any]]:
        """Yield each Keras model that the pass has called, with its arguments. A graph's are computed again."""
        yield from ((model(), given) for model, given in self._recorder.arguments.model_calls())
        for call in found.calls:
            for function, path in call.function.walk():
                for model, given in function.annotations.model_calls:
                    symbols = [each() for _, each in leaves(given, _is_reference)]
                    keys = [(*path, function.references.get(getattr(each, "name", ""), "")) for each in symbols]
                    known = dict(zip(map(id, symbols), computed_again(call, keys), strict=True))
                    if all(each is not None for each in known.values()):
                        yield model(), mapped(given, _is_reference, lambda _, each: known[id(each())])  # noqa: B023

    def _evaluation(self, model: Any, given: Any) -> ForwardPass:
        """Trace the model, since running it could write to its variables and would move the generators on."""
        from ...keras.evaluation import evaluate

        def run() -> list[Any]:
            outputs = evaluate(model, *mapped(given, is_plain_tensor, lambda _, each: tf.identity(each)))
            return list(filter(is_plain_tensor, tf.nest.flatten(outputs, expand_composites=True)))

        try:
            traced = tf.function(run, autograph=False).get_concrete_function()
        except Exception as error:
            raise CannotRun(f"tracing {model.name} with training=False raised {type(error).__name__}") from None
        function, outputs = function_of(private.atomic_of(traced)), list(traced.graph.outputs)
        call = RecordedCall(function, list(traced.captured_inputs), outputs, PLAIN, self._agent.moment)
        batch = [each for _, each in leaves(given, is_plain_tensor)]
        return RecordedForward([call], outputs, batch, self._variables.is_weight, draws_anew=True)


def _batch_of(found: TrainingPass) -> list[Any]:
    """Leave out a model's own constants, such as a table of as many positions as the batch has rows."""
    ops = [each for each in reversed(found.records) if isinstance(each, RecordedOp)]
    first_use = {id(tensor): op.context for op in ops for tensor in op.inputs}
    batch = [
        it for (it,) in found.by_row if not first_use.get(id(it), PLAIN).in_model or found.was_given(TensorValue(it))
    ]
    is_only_axes = all(each.dtype == tf.int32 and private.element_count(each) <= _MOST_AXES for each in batch)
    return (is_only_axes and _drawn_batch(found)) or batch


def _drawn_batch(found: TrainingPass) -> list[Any]:
    """Return the noise that a pass without a batch draws ahead of its models, as a generator's does."""
    ops = (each for each in found.records if isinstance(each, RecordedOp) and "Random" in each.type)
    drawn = [each.outputs[0] for each in ops if not each.context.in_model and "KeyCounter" not in each.type]
    for call in found.calls:
        nodes = (each for each in call.function.nodes if not call.function.context(each, call.context).in_model)
        drawn += [call.exported.get(Scope().keys(call.function, each)[0]) for each in nodes if is_random(each)]
    drawn = [each for each in drawn if isinstance(each, private.EagerTensor) and private.rank_of(each)]
    return [each for each in drawn if len(each) == len(drawn[0])]


def _bypassed(found: TrainingPass) -> Iterator[Any]:
    """Yield the models' outputs that are a softmax over another axis than the last. Keras's losses go round that."""
    ops = [each for each in found.records if isinstance(each, RecordedOp) and each.context.in_model]
    used = {id(each) for op in ops if op.context.phase == "forward" for each in op.inputs}
    for op in (each for each in ops if each.type not in _AS_LOSSES_DO):
        yield from (each for each in op.outputs if id(each) not in used and private.logits_behind(each) is not None)
    for call in found.calls:
        for function, path in call.function.walk():
            for name in filter(function.references.__contains__, function.annotations.outputs):
                output = function.graph.get_tensor_by_name(name)
                if output.op.type not in _AS_LOSSES_DO and private.logits_behind(output) is not None:
                    yield Inside(call, (*path, function.references[name]))


def _is_reference(item: object) -> bool:
    return isinstance(item, weakref.ref)
