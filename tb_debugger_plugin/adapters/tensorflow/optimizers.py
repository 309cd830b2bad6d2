"""Reading a Keras optimizer's learning rate and loss scale, without running code that could disturb the program."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from . import devices, private
from .values import TensorValue, components_of


def loss_scale_of(optimizer: Any) -> Any:
    """Return the variable or the number by which the optimizer divides its gradients."""
    return components_of(private.of_keras().loss_scale_of(optimizer))[0]


def traced_schedule(schedule: Any, dtype: Any) -> Any:
    """Return a function from the count of updates to the rate, or None if the schedule depends on anything else."""
    if not hasattr(schedule, "get_config"):  # It is a plain function, which may do anything.
        return None
    own = copy.copy(schedule)  # A schedule may keep its latest result, which would now be a symbol.
    with suppress(Exception), private.unobserved():
        rate = tf.function(lambda count: tf.cast(tf.reshape(own(count), []), tf.float32))
        concrete = rate.get_concrete_function(tf.TensorSpec([], dtype))
        if not (concrete.captured_inputs or concrete.function_def.signature.is_stateful):
            return concrete
    return None


def eager_numbers(optimizer: Any, losses: Sequence[Any], gradients: Sequence[Any]) -> list[float]:
    """Return the sum of the losses, the gradients' norm and the learning rate. One that is not known is NaN.

    What is on an accelerator is reduced there, and read at once.
    """
    with private.unobserved():
        scale = 1.0 if optimizer is None else loss_scale_of(optimizer)
        rate = math.nan if optimizer is None else _rate_now(optimizer)
        if any(devices.is_accelerator(each.backing_device) for each in gradients):
            loss = tf.add_n([tf.reduce_sum(_as_float(each)) for each in losses]) if losses else math.nan
            norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(_as_float(each)) for each in gradients]))
            return list(tf.stack([loss, norm / _as_float(scale), _as_float(rate)]).numpy().tolist())
        loss = sum(float(TensorValue(each).numbers().sum()) for each in losses) if losses else math.nan
        norm = math.hypot(*map(_norm_on_host, gradients))
        return [loss, norm / (float(scale) or math.nan), float(rate)]


def _norm_on_host(tensor: Any) -> float:
    if tensor.dtype not in (tf.float32, tf.float64):
        return TensorValue(tensor).norm()
    numbers = TensorValue(tensor).numpy()
    return math.sqrt(np.vdot(numbers, numbers))  # This is one pass with no copy, and it raises no warning.


def _rate_now(optimizer: Any) -> Any:
    rate, counter = private.of_keras().learning_rate_of(optimizer)
    if isinstance(rate, tf.Variable):
        return components_of(rate)[0]
    with suppress(Exception):  # The optimizer is about to raise it for the program.
        if hasattr(rate, "get_config"):
            return tf.reshape(copy.copy(rate)(components_of(counter)[0]), [])
    return math.nan


def _as_float(tensor: Any) -> Any:
    tensor = tf.convert_to_tensor(tensor)
    return tf.cast(tf.abs(tensor) if tensor.dtype.is_complex else tensor, tf.float32)
