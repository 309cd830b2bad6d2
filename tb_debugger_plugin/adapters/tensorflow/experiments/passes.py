"""Offering the agent a step's last pass, and its Keras models in evaluation, to be run op by op."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from ....agent.containers import leaves, mapped
from ....agent.contract import Agent, CannotRun, ForwardPass, TrainedPass
from .. import private
from ..capture.tensors import is_plain_tensor
from ..capture.variables import Variables
from ..graphs.annotations import PLAIN
from ..graphs.functions import function_of
from ..recording.recorder import Recorder
from ..recording.records import RecordedCall
from ..replay.pass_finder import PassFinder
from ..replay.training_passes import TrainingPass
from ..values import TensorValue
from .forward import RecordedForward
from .ops import OpReporter


class Experiments:
    """The source of those passes. It reads the journal, so it must be asked while the update is checked."""

    def __init__(self, agent: Agent, recorder: Recorder, variables: Variables, passes: PassFinder) -> None:
        self._agent, self._recorder, self._variables, self._passes = agent, recorder, variables, passes

    def _latest(self) -> TrainingPass:
        if self._passes.is_shared:
            raise CannotRun("the batch is shared out among several replicas")
        return self._passes.pass_with(None, {})

    def trained_pass(self) -> TrainedPass:
        found = self._latest()
        if not (losses := found.own(self._recorder.journal.differentiated)):
            raise CannotRun("the ops that computed the loss were not recorded")
        is_even = not found.why_no_example
        batch = [each for (each,) in found.by_row] if is_even else list(found.sources.values())
        forward = RecordedForward(found.records, losses, batch, self._variables.is_weight)
        rows = [TensorValue(each).numpy() for each in batch] if is_even else []
        is_keras = bool(found.named) or any("model" in each.function.roles for each in found.calls)
        return TrainedPass(forward, rows, is_axis_sure=is_keras)

    def evaluation_passes(self) -> Sequence[ForwardPass]:
        with private.unobserved():
            calls = {id(model): (model, given) for model, given in self._model_calls(self._latest()) if model}
            return [self._evaluation(*each) for each in calls.values()]

    def _model_calls(self, found: TrainingPass) -> Iterator[tuple[Any, Any]]:
        """Yield each Keras model that the pass has called, with its arguments. A graph's are computed again."""
        yield from ((model(), given) for model, given in self._recorder.arguments.model_calls())
        for call in found.calls:
            for function, path in call.function.walk():
                for model, given in function.annotations.model_calls:
                    symbols = [each() for _, each in leaves(given, _is_reference)]
                    references = [function.references.get(getattr(each, "name", "")) for each in symbols]
                    inside = {(*path, it): each for it, each in zip(references, symbols, strict=True) if it}
                    records = [replace(call, exported=call.exported | inside)]
                    tensors = RecordedForward(records, symbols, (), lambda _: False).results(OpReporter(None, ()))
                    if all(each is not None for each in tensors):
                        known = dict(zip(map(id, symbols), tensors, strict=True))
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


def _is_reference(item: object) -> bool:
    return isinstance(item, weakref.ref)
