"""This gives the batch of a call, and runs the call again on other rows of it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ....agent.contract import Batch, Update
from ....agent.faults import examples
from ....agent.faults.examples import Blame
from ....schema.moment import Moment
from ....schema.origin import Examples
from ....tensors.dtypes import Array
from ..analysis.layout import Slot
from ..running.call import Call
from ..running.numbers import read_numbers
from ..values import array_like, is_key, value_of_array

_NO_INDICES = "only Keras's `fit` on arrays shows where a row came from"
NOT_SEEN = "the rows of this step's batch were not seen"


class Rows:
    """The batch is those arguments that are no state and have the same number of rows."""

    def __init__(self, call: Call, moment: Moment, part: int = 0) -> None:
        """`part` is the pass of the call. A loop over micro-batches may take each from the arguments' first axis."""
        self._call, self._moment, program = call, moment, call.program
        shapes = {each: shape for each in program.batch if (shape := _shape_by_rows(call.arguments[each.place]))}
        turns = program.layout.passes[0].weights.repeats if program.passes else 1
        is_stacked = turns > 1 and bool(shapes) and all(each[0] == turns and each[1:] for each in shapes.values())
        self._turn: tuple[int, ...] = (part % turns,) if is_stacked else ()
        sizes = Counter(each[len(self._turn)] for each in shapes.values())
        self.size = min(sizes, key=lambda size: (size not in self._given_to_model(), -sizes[size], size), default=0)
        self._slots = [each for each, shape in shapes.items() if shape[len(self._turn)] == self.size]

    def _given_to_model(self) -> set[int]:
        sites = self._call.program.sites
        return {
            each.nodes[0].aval.shape[0]
            for each in sites
            if each.point.info.kind == "input" and each.nodes[0].aval.shape
        }

    def _numbers(self, slot: Slot) -> Array:
        numbers: Array = value_of_array(self._call.arguments[slot.place]).numpy()
        return numbers

    def batch(self) -> Batch | None:
        call, layout = self._call, self._call.program.layout
        tensors = {each.name: value_of_array(call.arguments[each.place]) for each in call.program.batch}
        tensors |= {each.name: tensors[each.name].take(self._turn[0], 0) for each in self._slots if self._turn}
        generators = {name: value_of_array(call.arguments[at]).numpy() for name, at in layout.generators.items()}
        return Batch(tensors, self._moment, generators) if tensors else None

    def examples(self, blame: Blame) -> Examples:
        labels = [each.name for each in self._slots if each.kind == "labels"]
        inputs = [each for each in self._slots if each.kind != "labels"] or self._slots
        flawed = (each for each in inputs if value_of_array(self._call.arguments[each.place]).flaws())
        part = self._moment.part if self._turn or self._call.program.passes == 1 else 0
        tensor = next(flawed, inputs[0]).name
        return examples.described(
            blame, None, _NO_INDICES, part=part, parts=part + 1, tensor=tensor, labels=labels[0] if labels else ""
        )

    def copy(self, most_bytes: int) -> list[Array] | None:
        arrays = [self._numbers(each)[self._turn] for each in self._slots]
        count = min(self.size, most_bytes * self.size // (sum(each.nbytes for each in arrays) or 1))
        return [each[:count].copy() for each in arrays] if count else None

    def with_rows(self, rows: Sequence[int]) -> Update:
        return self._trial(lambda _, own: own[list(rows)])

    def with_copy(self, kept: Sequence[Array]) -> Update | None:
        own = [self._numbers(each)[self._turn] for each in self._slots]
        if [(each.shape[1:], each.dtype) for each in kept] != [(each.shape[1:], each.dtype) for each in own]:
            return None
        return self._trial(lambda place, _: kept[place][np.arange(self.size) % len(kept[place])])

    def _trial(self, rows_for: Callable[[int, Array], Array]) -> Update:
        arguments = list(self._call.arguments)
        for place, slot in enumerate(self._slots):
            numbers = self._numbers(slot).copy()
            numbers[self._turn] = rows_for(place, numbers[self._turn])
            given = arguments[slot.place]
            arguments[slot.place] = array_like(given, numbers) if isinstance(given, jax.Array) else numbers
        return read_numbers(self._call.program, self._call.run_again(arguments=arguments).numbers)


def _shape_by_rows(array: Any) -> tuple[int, ...]:
    """An old-style random key is a pair of integers, and no batch of two."""
    kind = jax.typeof(array)
    is_a_key = is_key(kind.dtype) or (kind.dtype == np.uint32 and kind.shape[-1:] == (2,))
    return () if is_a_key else tuple(kind.shape)
