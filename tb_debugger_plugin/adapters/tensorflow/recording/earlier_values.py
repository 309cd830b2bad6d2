"""Reading from a step's records what its variables held before it changed them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from ....tensors.dtypes import Array
from .. import private
from ..graphs.functions import VARIABLE_WRITES
from ..values import TensorValue, flaws_of, read_variable
from .records import Record, RecordedCall

_LONGEST_SEED = 8


class EarlierValue(NamedTuple):
    """A variable and what it held before. It is the `tensor` of a `Suspect` that is a weight."""

    handle: Any
    value: Any  # None if it is not known.

    def spoiled(self) -> Any:
        """Return the variable's present value if it has newly become non-finite, and else None."""
        if (dtype := private.variable_dtype(self.handle)) is None:
            return None
        now = read_variable(self.handle, dtype)
        flaws = flaws_of(now)
        return now if flaws and flaws != flaws_of(self.value) else None


def first_values(records: Sequence[Record]) -> dict[int, EarlierValue]:
    """Return the first value that each variable was seen to hold, by the id of its handle."""
    found: dict[int, EarlierValue] = {}
    for record in records:
        for handle, value in _values_seen(record):
            if id(handle) not in found:
                found[id(handle)] = EarlierValue(handle, value)
    return found


def before_writes(records: Sequence[Record]) -> dict[int, Any]:
    """Return what each variable that may have changed held, as far as that is known, by the id of its handle.

    What the program writes ahead of the first pass, such as a new learning rate, is no part of the step. If an update
    has changed a variable whose earlier value is lost, all of that update's are left out, so that they fit together.
    """
    first: dict[int, Any] = {}
    written: dict[int, bool] = {}  # Whether the optimizer wrote it.
    for record in itertools.dropwhile(lambda each: not each.is_in_forward_pass, records):
        for handle, value in _values_seen(record):
            first.setdefault(id(handle), value)
            if isinstance(record, RecordedCall):
                written.setdefault(id(handle), False)
        if not isinstance(record, RecordedCall) and record.type.startswith((*VARIABLE_WRITES, "Rng")):
            first.setdefault(id(record.inputs[0]), None)
            written[id(record.inputs[0])] = record.context.phase == "optimizer"
    known = {key for key in written if isinstance(first[key], private.EagerTensor)}
    is_whole = all(key in known or first[key] is None for key, by_update in written.items() if by_update)
    return {key: first[key] for key in known if is_whole or not written[key]}


def seeds_before(records: Sequence[Record]) -> dict[int, Array]:
    """Return those of `before_writes` that could be a random generator's state."""
    values = before_writes(records).items()
    small = ((key, each) for key, each in values if private.element_count(each) <= _LONGEST_SEED)
    return {key: TensorValue(each).numpy() for key, each in small if each.dtype.is_integer and each.shape.rank == 1}


def _values_seen(record: Record) -> Iterator[tuple[Any, Any]]:
    if isinstance(record, RecordedCall):
        yield from ((record.inputs[place], value) for place, value in record.earlier.items())
    elif record.type == "ReadVariableOp" and record.inputs[0].dtype == tf.resource:
        yield record.inputs[0], record.outputs[0]
    elif record.type == "RngReadAndSkip":  # It gives the state that it found, padded to the longest algorithm's.
        with private.unobserved():
            length = int(tf.raw_ops.VariableShape(input=record.inputs[0])[0])
            state = record.outputs[0][:length]
        yield record.inputs[0], state
