"""Every use of Keras's private API. `check_names` fails when one of them has moved."""

import inspect
import operator
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.keras_tensor import any_symbolic_tensors
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.symbolic_scope import in_symbolic_scope as in_symbolic_scope
from keras.src.backend.common.variables import Variable as Variable
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.ops.node import Node as Node
from keras.src.ops.operation import Operation as Operation
from keras.src.optimizers.base_optimizer import BaseOptimizer as BaseOptimizer
from keras.src.random.seed_generator import global_seed_generator as global_seed_generator
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator as EpochIterator

from ..common.names import require, require_in_code

# The one method that every real forward pass goes through. Keras 3.12, the last for Python 3.10, has only `__call__`.
LAYER_CALL = "_dispatch_call" if hasattr(Operation, "_dispatch_call") else "__call__"
TAKE_STATE = "_get_jax_state"  # On JAX, `fit` takes the values out of the variables with this.
COMPUTE_LOSS = ("_compute_loss", "compute_loss")  # The first calls the second, which a model may override.
COMPUTE_ATTENTION = "_compute_attention"  # `MultiHeadAttention` hands this its projected queries and keys.
AVERAGE = "average"  # The name of an optimizer's moving average of a weight ends so.
_GLOBAL_SEEDS = "global_seed_generator"
_LOGITS = "_keras_logits"
_LOOPS = ("fit", "evaluate", "predict")
# Where `_compute_attention` has no `use_causal_mask`, it has just these, and is given the causal mask with the others.
_PLAIN_ATTENTION = {"self", "query", "key", "value", "attention_mask", "training", "return_attention_scores"}

# None until it is initialized. `.value` will not do, as it is a cast copy under mixed precision.
backend_variable: Callable[[Any], Any] = operator.attrgetter("_value")
# Counts the calls of an optimizer's `apply`, where `iterations` counts only those that updated the weights.
gradient_batches: Callable[[Any], Any] = operator.attrgetter("_iterations")
takes_training: Callable[[Any], bool] = operator.attrgetter("_call_has_training_arg")
added_losses: Callable[[Any], list[Any]] = operator.attrgetter("_losses")
children: Callable[[Any], list[Any]] = operator.attrgetter("_layers")


def check_names() -> None:
    """Raise AttributeError if Keras lacks a name that is used only later. It makes no layer and draws no seed."""
    require_in_code(getattr(Operation, LAYER_CALL), "call", "quantized_call")  # It is the one that picks the method.
    require_in_code(keras.Layer, "_layers", "_trainable_variables", "_non_trainable_variables", "_seed_generators")
    require_in_code(keras.Layer, "_call_has_training_arg", "_losses")
    require_in_code(Variable, "_value", "_dtype")
    require_in_code(BaseOptimizer, AVERAGE, "_variables")
    require_in_code(keras.Metric, "_variables")
    require_in_code(Node, "operation")
    require_in_code(BaseOptimizer, "_iterations", "_learning_rate", "_trainable_variables")
    require_in_code(BaseOptimizer, "gradient_accumulation_steps", "loss_scale_factor")
    require(BaseOptimizer, "apply", "scale_loss", "stateless_apply")
    require_in_code(keras.optimizers.LossScaleOptimizer, "inner_optimizer", "dynamic_scale", "initial_scale")
    require_in_code(LossFunctionWrapper, "_fn_kwargs")
    require_in_code(keras.activations.softmax, _LOGITS)
    require_in_code(global_seed_generator, _GLOBAL_SEEDS)
    require(keras.Model, *COMPUTE_LOSS)
    require(global_state, "get_global_attribute")
    require_in_code(ArrayDataAdapter, "_inputs")
    require_in_code(EpochIterator, "data_adapter")
    require_in_code(keras.Model.fit, "epoch_iterator")
    attention = getattr(keras.layers.MultiHeadAttention, COMPUTE_ATTENTION)
    if set(inspect.signature(attention).parameters) != _PLAIN_ATTENTION:
        require_in_code(attention, "query", "key", "attention_mask", "use_causal_mask")
    if keras.backend.backend() == "jax":
        require_in_code(keras.Model.fit, "_jax_state")
        require_in_code(getattr(keras.Model, TAKE_STATE), "optimizer_variables", "purge_model_variables")


def is_symbolic_call(args: Any, kwargs: Any) -> bool:
    return bool(in_symbolic_scope() or (LAYER_CALL == "__call__" and any_symbolic_tensors(args, kwargs)))


def with_inner_layers(layer: Any) -> Iterator[Any]:
    yield layer
    for child in children(layer):
        yield from with_inner_layers(child)


def own_weights(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def own_variables(owner: Any) -> list[Any]:
    """Return a metric's or an optimizer's. One whose `__init__` has raised may still be alive, and has none."""
    return list(vars(owner).get("_variables", ()))


def is_made(variable: Any) -> bool:
    return hasattr(variable, "_dtype") and hasattr(variable, "_value")


def seed_states(layer: Any) -> list[Any]:
    return [generator.state for generator in layer._seed_generators]


def global_seed_states() -> list[Any]:
    """Return the global generator's state, if a random op has made it yet. Making it would draw from Python's."""
    generator = global_state.get_global_attribute(_GLOBAL_SEEDS)
    return [generator.state] if generator else []


def purpose_of_iterator(frame: FrameType | None) -> str:
    """Return `fit`, `evaluate` or `predict` for the `EpochIterator` that this frame makes. A fit's second validates."""
    while frame and frame.f_code.co_name not in _LOOPS:
        frame = frame.f_back
    return "" if frame is None else "evaluate" if "epoch_iterator" in frame.f_locals else frame.f_code.co_name


def arrays_of(data_adapter: Any) -> list[Any]:
    """Return the arrays that `fit` was given, if any. A `validation_split` has taken its part off their end."""
    return list(keras.tree.flatten(data_adapter._inputs)) if isinstance(data_adapter, ArrayDataAdapter) else []


def built_for(optimizer: Any) -> list[Any]:
    """Return the weights that `apply` updates when it is given none."""
    return list(optimizer._trainable_variables)


def inner_optimizer(optimizer: Any) -> Any:
    """Return the one that a loss scaler wraps, or else the optimizer itself."""
    return optimizer.inner_optimizer if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) else optimizer


def loss_scale_of(optimizer: Any) -> Any:
    """Return the backend's variable, or the number, by which the optimizer divides its gradients."""
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return float(optimizer.loss_scale_factor or 1)
    return optimizer.dynamic_scale._value if optimizer.built else float(optimizer.initial_scale)


def learning_rate_of(optimizer: Any) -> tuple[Any, Any]:
    """Return the rate, which is the backend's variable or a schedule, and the counter that a schedule takes."""
    inner = inner_optimizer(optimizer)
    rate = inner._learning_rate
    return rate._value if isinstance(rate, Variable) else rate, inner._iterations._value


def rate_variable(optimizer: Any) -> Any:
    """Return the backend's variable for the learning rate, or None if the rate follows a schedule."""
    rate = inner_optimizer(optimizer)._learning_rate
    return rate._value if isinstance(rate, Variable) else None


def logits_behind(tensor: Any) -> Any:
    """Return what Keras's softmax or sigmoid was given, if the tensor is its result. No other has the attribute."""
    return getattr(tensor, _LOGITS, None)


def takes_logits(loss: Any) -> bool:
    return isinstance(loss, LossFunctionWrapper) and loss._fn_kwargs.get("from_logits") is True


def copy_mask(tensor: Any, other: Any) -> None:
    if (mask := get_keras_mask(tensor)) is not None:
        set_keras_mask(other, mask)


def keeping_state(original: Callable[..., Any], model: Any, **wanted: bool) -> Any:
    """Leave the model its state. Keras puts back only what a step has returned, and the first may end in a fault."""
    state = original(model, **wanted)
    if wanted.get("purge_model_variables") and wanted.get("optimizer_variables"):
        kinds = ("trainable", "non_trainable", "optimizer", "metrics")
        model._jax_state = {f"{kind}_variables": values for kind, values in zip(kinds, state, strict=True)}
    return state
