"""What the Keras adapter needs of TensorFlow."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from ....agent.containers import leaves
from ....agent.contract import Agent, LayerInfo, ModelCall
from ....agent.values import Value
from ....schema.catalog import LABELS, TensorInfo
from ....schema.moment import Moment
from ....tensors.dtypes import Array
from ...common.layers import call_layer
from ...keras.variable_history import VariableHistory
from .. import private, values
from ..graphs.annotations import TapPoint, annotations_of
from ..recording.earlier_values import before_writes, seeds_before
from ..recording.recorder import Recorder
from .gradients import Gradients
from .pass_tracker import PassTracker
from .tensors import Tensors, device_of, is_plain_tensor
from .variables import Variables


class TensorFlowBackend(Tensors, VariableHistory):
    """TensorFlow's `KerasBackend`, which reports eager tensors as they come, and annotates traced ones."""

    def __init__(
        self, agent: Agent, recorder: Recorder, variables: Variables, passes: PassTracker, gradients: Gradients
    ) -> None:
        super().__init__(agent, recorder)
        self._passes = passes
        self._variables = variables
        self.nesting = recorder.contexts
        # Other parts have these as the protocol wants them.
        self.layer_changed = recorder.contexts.note_in_graph
        self.name_weight = variables.name
        self.loss_scaled = gradients.loss_scaled
        self.apply_gradients = gradients.apply

    is_tensor = staticmethod(is_plain_tensor)
    is_untouchable = staticmethod(private.is_in_v1_graph)  # That is the stock client's.
    records_gradients = staticmethod(private.is_recording)
    device_of = staticmethod(device_of)
    overwrite = staticmethod(values.overwrite)

    def model_called(self, call: ModelCall) -> None:
        if graph := private.tracing_graph():
            annotations_of(graph).add(TapPoint("model", graph.version, model=call.model))
        elif private.is_first_replica():
            self._passes.model_called(call)

    def add_buffers(self, source: Callable[[], Iterable[Any]]) -> None:
        """Keep no list, since the journal has the earlier value of every variable that a step reads."""

    def announce(self, infos: Iterable[TensorInfo]) -> None:
        """List eager tensors. A graph's are listed when it is about to run, with their shapes."""
        if tf.executing_eagerly():
            self._agent.listing.announce(infos)

    def emit(self, info: TensorInfo, tensor: Any, arguments: Sequence[Any] = ()) -> Any:
        tensor = super().emit(info, tensor)
        if self._agent.demand.samples_health and info.kind in ("input", "activation") and tf.executing_eagerly():
            self._agent.health.output(info.name, values.TensorValue(tensor))
        return tensor

    def call_keras_layer(self, layer: Any, info: LayerInfo, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_model_call = info.is_model and not self.nesting.depth
        if is_model_call and (self._recorder.journal.is_on or not tf.executing_eagerly()):
            run = partial(self._call_model, layer, info.input_name, run)
        output = call_layer(self._agent, self, info, run, args, kwargs)
        if is_model_call or self._passes.outputs.wanted:
            with self._agent.error_boundary:
                self._note_output(info, output, is_model_call)
        return output

    def _note_output(self, info: LayerInfo, output: Any, is_model_call: bool) -> None:
        graph, outputs = private.tracing_graph(), self._passes.outputs
        if not (graph or outputs.wanted):
            return
        tensors = [each for _, each in leaves(output, is_plain_tensor, "") if is_plain_tensor(each)]
        if graph:
            annotations_of(graph).add_outputs(tensors if is_model_call else ())
        elif is_model_call:
            outputs.returned(tensors)
        elif tensors and not self.is_tapping():  # The origin of a bad output names its inputs.
            self._recorder.name(tensors[0], TensorInfo(info.name, "activation", info.type))

    def _call_model(self, model: Any, input_name: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Keep the model's arguments. Its call has been reported by now, so the moment is this batch's."""
        with self._agent.error_boundary:
            if graph := private.tracing_graph():
                annotations_of(graph).add_model_call(model, (args, kwargs))
            else:
                self._recorder.arguments.add(self._agent.moment, input_name, args, kwargs, model)
        return run(*args, **kwargs)

    def call_keras_loss(self, loss: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._agent.error_boundary:
            self._note_targets(*args, **kwargs)
        result = run(*args, **kwargs)
        if (graph := private.tracing_graph()) and is_plain_tensor(result):
            with self._agent.error_boundary:
                annotations_of(graph).add_loss(result)
        return result

    def _note_targets(
        self, y_true: Any = None, y_pred: Any = None, sample_weight: Any = None, *_: Any, **__: Any
    ) -> None:
        """Keep a loss's targets. Sample weights are `labels.1`, unless a part of the labels may have that name."""
        known = self._agent.listing.known(LABELS)
        if known and known.kind != "labels":  # The program has a tensor of that name itself.
            return
        weights = f"{LABELS}.sample_weight" if tf.nest.is_nested(y_true) else f"{LABELS}.1"
        if self._recorder.journal.is_on and tf.executing_eagerly():
            self._recorder.arguments.add(self._agent.moment, LABELS, (y_true,), {})
            self._recorder.arguments.add(self._agent.moment, weights, (sample_weight,), {})
        if self.is_tapping():
            name = self.name_call(weights)
            if is_plain_tensor(sample_weight):
                self.emit(TensorInfo(name, "labels", "labels", stack=self.stack()), sample_weight)

    def values_before(self, variables: Mapping[str, Any]) -> dict[str, Value]:
        earlier = _by_name(variables, before_writes(self._recorder.journal.since_guilty_pass()))
        return {name: values.TensorValue(each) for name, each in earlier.items()}

    def seeds_before(self, states: Mapping[str, Any], moment: Moment) -> dict[str, Array]:
        return _by_name(states, seeds_before(self._recorder.journal.since_guilty_pass()))

    def name_of_plain(self, variable: Any) -> str:
        return self._variables.name_of(variable)


def _by_name(variables: Mapping[str, Any], by_handle: Mapping[int, Any]) -> dict[str, Any]:
    keys = {name: id(values.handle_of(values.variable_of(each))) for name, each in variables.items()}
    return {name: by_handle[key] for name, key in keys.items() if key in by_handle}
