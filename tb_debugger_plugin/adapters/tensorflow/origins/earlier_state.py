"""This reads from the journal what the variables held before a step or a pass changed them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from ....tensors.dtypes import Array
from .. import private
from ..graphs.functions import VARIABLE_WRITES
from ..values import TensorValue
from .entries import Called, Executed

_LONGEST_SEED = 8


def before_writes(entries: Sequence[Executed | Called]) -> dict[int, Any]:
    """Gives by the id of its handle what each variable that may have changed held, as far as that is known.

    What the program writes ahead of the first pass, such as a new learning rate, is no part of the step. If an update
    has changed a variable whose earlier value is lost, all of that update's are left out, so that they fit together.
    """
    first: dict[int, Any] = {}
    written: dict[int, bool] = {}  # It says whether the optimizer wrote it.
    for entry in itertools.dropwhile(lambda each: not each.is_in_forward_pass, entries):
        for handle, value in _values_seen(entry):
            first.setdefault(id(handle), value)
            if isinstance(entry, Called):
                written.setdefault(id(handle), False)
        if isinstance(entry, Executed) and entry.type.startswith((*VARIABLE_WRITES, "Rng")):
            first.setdefault(id(entry.inputs[0]), None)
            written[id(entry.inputs[0])] = entry.setting.phase == "optimizer"
    known = {key for key in written if isinstance(first[key], private.EagerTensor)}
    is_whole = all(key in known or first[key] is None for key, by_update in written.items() if by_update)
    return {key: first[key] for key in known if is_whole or not written[key]}


def seeds_of(entries: Sequence[Executed | Called]) -> dict[int, Array]:
    """Gives the same for the variables that could be a random generator's state."""
    values = before_writes(entries).items()
    small = ((key, each) for key, each in values if private.element_count(each) <= _LONGEST_SEED)
    return {key: TensorValue(each).numpy() for key, each in small if each.dtype.is_integer and each.shape.rank == 1}


def _values_seen(entry: Executed | Called) -> Iterable[tuple[Any, Any]]:
    if isinstance(entry, Called):
        return [(entry.inputs[place], value) for place, value in entry.earlier.items()]
    return _read_by(entry)


def _read_by(op: Executed) -> Iterator[tuple[Any, Any]]:
    if op.type == "ReadVariableOp" and op.inputs[0].dtype == tf.resource:
        yield op.inputs[0], op.outputs[0]
    elif op.type == "RngReadAndSkip":  # It gives the state that it found, padded to the longest algorithm's.
        with private.unobserved():
            length = int(tf.raw_ops.VariableShape(input=op.inputs[0])[0])
            state = op.outputs[0][:length]
        yield op.inputs[0], state
