"""Finding among a batch's records a scalar, such as a loss, that has gone bad and led to no update."""

from collections.abc import Hashable, Sequence
from typing import Any

from ....agent.faults.handled import Results
from .. import private
from ..values import flaws_of
from .records import Record, RecordedCall, RecordedOp

_NOT_COMPUTED = ("_EagerConst", "Const", "Identity", "ReadVariableOp", "OptionalGetValue")
_TESTS = ("IsNan", "IsInf", "IsFinite")


def unused_scalar(records: Sequence[Record]) -> tuple[Any, Hashable] | None:
    """Return such a value that the program has not dealt with, and the place in the code that made it."""
    unchecked = (each for each in records if not (isinstance(each, RecordedCall) and each.has_checked_losses))
    scalars = [(output, record) for record in unchecked for output in record.outputs if _is_scalar(output)]
    makers = {id(output): record for output, record in scalars}

    def inputs_of(value: Any) -> list[Any]:
        return list(filter(_is_scalar, makers[id(value)].inputs))

    def is_computed(value: Any) -> bool:
        if id(value) not in makers:
            return False
        return getattr(makers[id(value)], "type", "") not in _NOT_COMPUTED or any(map(flaws_of, inputs_of(value)))

    results = Results(lambda value: bool(flaws_of(value)), inputs_of, is_computed)
    if (found := results.first_unhandled(results.loose_ends([output for output, _ in scalars]))) is None:
        return _tested(records)
    maker = makers[id(found)]
    return found, maker.where if isinstance(maker, RecordedOp) else maker.function.name


def _tested(records: Sequence[Record]) -> tuple[Any, Hashable] | None:
    """Return a bad tensor whose test was reduced to one answer, as for skipping a batch. Any other test is a mask."""
    ops = [each for each in records if isinstance(each, RecordedOp)]
    answers = [each for each in ops if each.type in ("Any", "All") and isinstance(each.outputs[0], private.EagerTensor)]
    reduced = {id(each.inputs[0]) for each in answers if not private.rank_of(each.outputs[0])}
    tests = (each for each in ops if each.type in _TESTS and id(each.outputs[0]) in reduced)
    return next(((each.inputs[0], each.where) for each in tests if flaws_of(each.inputs[0])), None)


def _is_scalar(tensor: Any) -> bool:
    return isinstance(tensor, private.EagerTensor) and not private.rank_of(tensor) and tensor.dtype.is_floating
