"""The ops that give a checked call's verdict, and the numbers of its update, in one small tensor."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from ....agent.contract import Update
from .. import optimizers, private
from ..values import handle_of
from .function_defs import add_constant, add_node, add_op, reduce_all
from .functions import Function
from .variants import Export

_FLOAT = tf.float32.as_datatype_enum
_Tensor = tuple[str, int]  # A reference in a function's definition, and a dtype.


def read_numbers(numbers: Any) -> tuple[Update, list[float]]:
    """Read the tensor of `StepNumbers.add`: the update, in which an unknown number is NaN, and the others' sums."""
    total, loss, half_square, scale, rate, *others = private.host_view(numbers).tolist()
    norm = math.sqrt(2 * half_square) / scale if scale else math.nan
    return Update(is_finite=math.isfinite(total), loss=loss, norm=norm, learning_rate=rate), others


class StepNumbers:
    """The adder of those ops. The verdict sums the gradients' squares anyway, so their norm costs nothing more."""

    def __init__(self, definition: Any, function: Function, args: Sequence[Any], before: Mapping[int, _Tensor]) -> None:
        """`before` has the value of each variable ahead of the call, by its position among the arguments."""
        self.schedule: Any = None  # The wrapper calls this function, and so must keep it alive.
        self._definition, self._function = definition, function
        self._before = {id(args[place]): each for place, each in before.items()}
        self._unknown = add_constant(definition, math.nan, tf.float32)

    def add(
        self, checked: Sequence[tuple[Export, _Tensor]], weights: Sequence[_Tensor], others: Sequence[_Tensor]
    ) -> _Tensor:
        """Add the tensor. Its verdict is a sum of squares, one op for any rank. An overflow costs only a look."""
        tensors = {each.key: tensor for each, tensor in checked}
        squares = {key: self._half_square(tensor) for key, tensor in tensors.items()}
        total = self._sum([*squares.values(), *map(self._half_square, weights)])
        points = [each for each in self._function.all_points if each.is_checked]
        exported = {each.point for each, _ in checked}  # Those in loops and conditionals are not.
        losses = [each for each in points if each.role == "tensor"]
        loss = self._unknown
        if losses and exported.issuperset(losses):
            floats = [self._as_float(tensor) for each, tensor in checked if each.point in losses]
            loss = self._sum([reduce_all(self._definition, "Sum", each, _FLOAT) for each in floats])
        updates = [each for each in points if each.role == "update"] or [each for each in points if each not in losses]
        half_square = self._unknown
        # One replica's gradients are not applied, and nor are one pass's that the optimizer adds up.
        if updates and all(each in exported and not (each.is_shared or each.is_accumulating) for each in updates):
            half_square = self._sum([squares[each.key] for each, _ in checked if each.point in updates])
        every = self._function.optimizers()
        scale = self._scale(every) if every else add_constant(self._definition, 1, tf.float32)
        rate = self._rate(every[0]) if every else self._unknown
        numbers = [total, loss, half_square, scale, rate, *map(self._half_square, others)]
        return add_op(self._definition, "Pack", numbers, T=_FLOAT), _FLOAT

    def _scale(self, every: Sequence[Any]) -> str:
        first, *others = map(optimizers.loss_scale_of, every)
        if any(each is not first and not (isinstance(each, float) and each == first) for each in others):
            return self._unknown
        return add_constant(self._definition, first, tf.float32) if isinstance(first, float) else self._read(first)

    def _rate(self, optimizer: Any) -> str:
        rate, counter = private.of_keras().learning_rate_of(optimizer)
        if isinstance(rate, tf.Variable):
            return self._read(rate)
        if (count := self._before.get(id(handle_of(counter)))) is None:
            return self._unknown
        self.schedule = optimizers.traced_schedule(rate, counter.dtype)
        if self.schedule is None:
            return self._unknown
        call = add_node(self._definition, "PartitionedCall", [count[0]], Tin=[count[1]], Tout=[_FLOAT])
        call.attr["f"].func.name = private.atomic_of(self.schedule).name
        return f"{call.name}:output:0"

    def _read(self, variable: Any) -> str:
        value = self._before.get(id(handle_of(variable)))
        return self._as_float(value) if value else self._unknown

    def _as_float(self, tensor: _Tensor) -> str:
        reference, number = tensor
        if (dtype := tf.as_dtype(number)).is_complex:  # A cast would drop the imaginary part.
            real = dtype.real_dtype.as_datatype_enum
            return self._as_float((add_op(self._definition, "ComplexAbs", [reference], T=number, Tout=real), real))
        if number == _FLOAT:
            return reference
        return add_op(self._definition, "Cast", [reference], SrcT=number, DstT=_FLOAT)

    def _half_square(self, tensor: _Tensor) -> str:
        """Return an empty reference for a tensor of integers, such as a sparse gradient's indices."""
        if not ((dtype := tf.as_dtype(tensor[1])).is_floating or dtype.is_complex):
            return ""
        return add_op(self._definition, "L2Loss", [self._as_float(tensor)], T=_FLOAT)

    def _sum(self, references: Sequence[str]) -> str:
        terms = [each for each in references if each] or [add_constant(self._definition, 0, tf.float32)]
        return terms[0] if len(terms) == 1 else add_op(self._definition, "AddN", terms, T=_FLOAT)
