"""Every use of Keras's private API is here. A test fails when one of them moves."""

from typing import Any

from keras.src.backend.common.keras_tensor import any_symbolic_tensors
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.ops.node import Node
from keras.src.ops.operation import Operation
from keras.src.optimizers.base_optimizer import BaseOptimizer

__all__ = ["LAYER_CALL", "BaseOptimizer", "Node", "Operation", "in_symbolic_scope"]

# The one method that every real forward pass goes through. Keras 3.12, the last for Python 3.10, has only `__call__`.
LAYER_CALL = "_dispatch_call" if hasattr(Operation, "_dispatch_call") else "__call__"


def is_symbolic_call(args: Any, kwargs: Any) -> bool:
    return bool(in_symbolic_scope() or (LAYER_CALL == "__call__" and any_symbolic_tensors(args, kwargs)))


def children(layer: Any) -> list[Any]:
    return list(layer._layers)


def own_weights(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def seed_states(layer: Any) -> list[Any]:
    return [generator.state for generator in layer._seed_generators]


def built_for(optimizer: Any) -> list[Any]:
    """The weights that `apply` updates when it is given none."""
    return list(getattr(optimizer, "_trainable_variables", ()))


def gradient_batches(optimizer: Any) -> Any:
    """Counts the calls of `apply`, where `iterations` counts only those that updated the weights."""
    return optimizer._iterations


def backend_variable(variable: Any) -> Any:
    """Not `.value`, which is a cast copy under mixed precision. None until it is initialized."""
    return variable._value
