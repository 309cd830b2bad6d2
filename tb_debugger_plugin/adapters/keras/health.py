"""Health's evidence in Keras code: learning without `training=True`, probabilities given as logits, and schedules."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras

from ...agent.contract import Agent, KerasBackend
from ...agent.stacks import user_stack
from ...schema.catalog import Line, user_line
from ..common.identity import IdentityMap, with_subclasses
from ..common.measuring import measures
from ..common.op_graph import describe_eval_mode
from ..common.patches import Patches
from . import private

MODAL_LAYERS = (
    keras.layers.BatchNormalization,
    keras.layers.Dropout,
    keras.layers.GaussianDropout,
    keras.layers.AlphaDropout,
)
_AS_LOGITS = (
    "{} has from_logits=True, but is given the probabilities of a softmax or a sigmoid. Keras makes up for that only "
    "on TensorFlow. Remove the activation, or from_logits."
)


class KerasHealth:
    """A look at each call as it runs or is traced, since a compiled step runs no Python."""

    def __init__(
        self, agent: Agent, patches: Patches, backend: KerasBackend, name_of: Callable[[Any], str | None]
    ) -> None:
        self._agent, self._backend, self._name_of = agent, backend, name_of
        self._in_training: IdentityMap[bool] = IdentityMap()  # By each layer's latest call with gradients.
        self._called_at: IdentityMap[Line | None] = IdentityMap()  # These models were not told to train.
        schedules = with_subclasses(keras.optimizers.schedules.LearningRateSchedule)
        for kind in (*schedules, keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau):
            if "__init__" in vars(kind):
                patches.wrap(kind, "__init__", self._schedule_made)

    def _schedule_made(self, original: Callable[..., None], schedule: Any, *args: Any, **kwargs: Any) -> None:
        original(schedule, *args, **kwargs)
        with self._agent.error_boundary:
            follows_loss = isinstance(schedule, keras.callbacks.ReduceLROnPlateau)
            self._agent.health.schedule_seen(user_line(user_stack(maker_of=schedule)), follows_loss)

    def called_with_gradients(self, layer: Any, kwargs: Mapping[str, Any], is_model: bool) -> None:
        is_training = self._in_training[layer] = kwargs.get("training") not in (None, False)
        if is_model and not is_training and id(layer) not in self._called_at.entries:
            self._called_at[layer] = self._line()

    def sample_ended(self, updated: Collection[str]) -> None:
        if updated:
            self._agent.health.looked("eval_mode")
        for model, line in self._called_at.items():
            layers = list(private.with_inner_layers(model))
            is_modal = any(isinstance(each, MODAL_LAYERS) and getattr(each, "rate", each.trainable) for each in layers)
            learns = any(self._name_of(each) in updated for each in model.trainable_weights)
            if is_modal and learns and not any(map(self._in_training.get, layers)):
                text, remedy = describe_eval_mode(model.name), "Call it with training=True."
                self._agent.health.symptom("eval_mode", text, line, remedy)

    @measures
    def loss_called(self, loss: Any, prediction: Any) -> None:
        if private.takes_logits(loss) and private.logits_behind(prediction) is not None:
            text = _AS_LOGITS.format(type(loss).__name__)
            self._agent.health.find("double_softmax", self._agent.moment.step, text, self._line())

    def _line(self) -> Line | None:
        """Return the user's line. While a function is traced, only the backend knows those behind AutoGraph's code."""
        return user_line(self._backend.stack() or user_stack())
