"""Skipping an update that the program applies by hand, where there is no optimizer to leave uncalled.

Zeros for gradients are not enough: momentum and weight decay would still move the weights, and dividing by the norm
would give a NaN. So until the next pass, each write that follows from those gradients is undone as soon as it is made.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import tensorflow as tf

from ...common.identity import IdentityMap, existing
from .. import private
from ..graphs.functions import READ_NO_NUMBERS, VARIABLE_WRITES
from ..values import assign_variable, read_variable
from .records import Record, RecordedCall


class HeldUpdate:
    """What the floating-point variables held at a skip, and which tensors have followed from it. Counters move on."""

    def __init__(self) -> None:
        self._earlier: IdentityMap[Any] = IdentityMap()
        self._weights: IdentityMap[bool] = IdentityMap()
        self._from_gradients: IdentityMap[bool] = IdentityMap()
        self._from_weights: IdentityMap[bool] = IdentityMap()  # Writing one of these to a weight is a decay.
        for handle in (each.handle for each in existing(private.ResourceVariable) if each.dtype.is_floating):
            if (dtype := private.variable_dtype(handle)) is not None:
                with suppress(tf.errors.OpError):  # It has no value yet.
                    self._earlier[handle] = read_variable(handle, dtype)

    def add(self, gradients: Iterable[Any], weights: Iterable[Any]) -> None:
        """Hold back the update with these gradients. `weights` are handles."""
        for each in gradients:
            self._from_gradients[each] = True
        for each in weights:
            self._weights[each] = self._from_weights[each] = True

    def follow(self, record: Record) -> None:
        if isinstance(record, RecordedCall):
            written, given = record.inputs, [each for each in record.inputs if each.dtype != tf.resource]
        elif record.type.startswith(VARIABLE_WRITES):
            written, given = record.inputs, record.inputs[1:]
        else:
            written, given = [], [] if record.type in READ_NO_NUMBERS else record.inputs
        is_update, is_decay = (any(map(each.get, given)) for each in (self._from_gradients, self._from_weights))
        for handle in written:
            is_weight = self._weights.get(handle)
            if (is_update or (is_decay and is_weight)) and (earlier := self._earlier.get(handle)) is not None:
                assign_variable(handle, earlier)
                self._from_gradients[handle] = not is_weight  # It is a momentum, which the weight's update reads.
        for output in record.outputs:
            self._from_gradients[output], self._from_weights[output] = is_update, is_decay
