"""The batch of a call, and running the call again on a changed one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ....agent.contract import Batch, Outcome, RecordedPass, RowSources
from ....agent.values import Value
from ....schema.moment import Moment
from ....tensors.dtypes import Array
from ...common.heap import trim_heap
from ..analysis.descriptions import TapNames
from ..analysis.roles import Slot
from ..running.call import Call
from ..running.summary import read_summary
from ..running.variants import Result, unrolled
from ..values import array_like, is_key, value_of_array


class RecordedCall(RecordedPass):
    """One pass of a call. Its batch is those arguments that are no state and have the same number of rows."""

    size = 0
    can_run = True

    def __init__(self, call: Call, moment: Moment, part: int) -> None:
        """`part` is the pass of the call. A loop over micro-batches may take each from the arguments' first axis."""
        self.call = call
        self._moment = moment
        self._part = part
        function = call.function
        shapes = {each: shape for each in function.batch if (shape := _shape_by_rows(call.arguments[each.place]))}
        loops = function.roles.passes[0].weights.repeats if function.passes else 1
        is_stacked = loops > 1 and bool(shapes) and all(each[0] == loops and each[1:] for each in shapes.values())
        self._at: tuple[int, ...] = (part % loops,) if is_stacked else ()  # The index of its micro-batch.
        sizes = Counter(each[len(self._at)] for each in shapes.values())
        given = {each.nodes[0].aval.shape[:1] for each in function.taps if each.spec.info.kind == "input"}
        given |= {function.outputs.rows} if function.outputs and not given else set()
        self.size = min(sizes, key=lambda size: ((size,) not in given, -sizes[size], size), default=0)
        self.slots = [each for each, shape in shapes.items() if shape[len(self._at)] == self.size]

    def _value(self, slot: Slot) -> Value:
        return value_of_array(self.call.arguments[slot.place])

    def batch(self) -> Batch | None:
        call = self.call
        tensors = {each.name: self._value(each) for each in call.function.batch}
        tensors |= {each.name: tensors[each.name].take(self._at[0], 0) for each in self.slots if self._at}
        places = call.function.roles.generators
        generators = {name: value_of_array(call.arguments[place]).numpy() for name, place in places.items()}
        return Batch(tensors, self._moment, generators) if tensors else None

    def row_sources(self, guilty: Sequence[int]) -> RowSources:
        labels = next((each.name for each in self.slots if each.kind == "labels"), "")
        inputs = [each for each in self.slots if each.kind != "labels"] or self.slots
        shown = next((each for each in inputs if self._value(each).flaws()), inputs[0])
        part = self._moment.part if self._at or self.call.function.passes == 1 else 0
        return RowSources(part=part, parts=part + 1, tensor=shown.name, labels=labels)

    def rows(self, count: int) -> list[Array]:
        return [self._value(each).numpy()[self._at][:count].copy() for each in self.slots]

    def arguments_with(self, batch: Sequence[Array]) -> list[Any] | None:
        """Return the call's arguments with these rows, or None if they have other shapes, which a jaxpr cannot take."""
        arguments = list(self.call.arguments)
        for slot, rows in zip(self.slots, batch, strict=True):
            numbers = self._value(slot).numpy()
            if rows.shape != numbers[self._at].shape:
                return None
            if self._at:
                numbers = numbers.copy()
                numbers[self._at] = rows
            else:
                numbers = rows
            given = arguments[slot.place]
            arguments[slot.place] = array_like(given, numbers) if isinstance(given, jax.Array) else numbers
        return arguments

    def run(self, batch: Sequence[Array], *, gradients: bool = False, outputs: bool = False) -> Outcome | None:
        """Run the whole call again, which gives the gradients whether or not they are asked for."""
        function = self.call.function
        if (arguments := self.arguments_with(batch)) is None:
            return None
        specs = (each.spec for each in function.taps if outputs and each.spec.info.kind in ("activation", "loss"))
        trim_heap()
        result = self.call.run_again(frozenset(specs), arguments)
        update = read_summary(function, result.summary)
        return Outcome(update.loss, update.norm, dict(self._outputs(result)), has_fault=not update.is_finite)

    def _outputs(self, result: Result) -> Iterator[tuple[str, Value]]:
        names = TapNames()
        part = 0
        for tapped, at in unrolled(result.tapped):
            part += tapped.spec.role == "loss"
            if tapped.spec.role == "tensor" and part == self._part:
                yield names.take(tapped.spec), value_of_array(tapped.of_iteration(at)[0])


def _shape_by_rows(array: Any) -> tuple[int, ...]:
    """Return the shape, or none for a random key. An old-style key is a pair of integers, and no batch of two."""
    kind = jax.typeof(array)
    is_a_key = is_key(kind.dtype) or (kind.dtype == np.uint32 and kind.shape[-1:] == (2,))
    return () if is_a_key else tuple(kind.shape)
