"""This looks among a batch's eager ops for a scalar, such as a loss, that has gone bad and led to no update."""

from collections.abc import Hashable, Sequence
from typing import Any

from .. import private
from .entries import Called, Executed, flaws_of

_NOT_COMPUTED = ("_EagerConst", "Const", "Identity", "ReadVariableOp", "OptionalGetValue")
_TESTS = ("IsNan", "IsInf", "IsFinite")


def unused_scalar(entries: Sequence[Executed | Called]) -> tuple[Any, Hashable] | None:
    """Gives the value, and the place in the code that made it.

    A scalar that a later op turns into another has been dealt with there, or is found there. A running total stays
    NaN once it is, so it counts only if a scalar behind it went bad in this batch.
    """
    makers = {
        id(output): (output, entry)
        for entry in entries
        if not (isinstance(entry, Called) and entry.is_judged)
        for output in entry.outputs or ()
        if _is_scalar(output)
    }
    used = {id(each) for _, entry in makers.values() for each in entry.inputs}
    pending = [pair for key, pair in makers.items() if key not in used and flaws_of(pair[0])]
    for output, entry in pending:
        inputs = [each for each in entry.inputs if _is_scalar(each) and flaws_of(each)]
        if not inputs and getattr(entry, "type", "") not in _NOT_COMPUTED:
            return output, entry.where if isinstance(entry, Executed) else entry.function.name
        pending += [makers.pop(id(each)) for each in inputs if id(each) in makers]
    return _tested(entries)


def _tested(entries: Sequence[Executed | Called]) -> tuple[Any, Hashable] | None:
    """A test that is reduced to one answer decides whether to skip a batch. Any other only makes a mask."""
    ops = [each for each in entries if isinstance(each, Executed)]
    answers = [each for each in ops if each.type in ("Any", "All") and isinstance(each.outputs[0], private.EagerTensor)]
    reduced = {id(each.inputs[0]) for each in answers if not private.rank_of(each.outputs[0])}
    tests = (each for each in ops if each.type in _TESTS and id(each.outputs[0]) in reduced)
    return next(((each.inputs[0], each.where) for each in tests if flaws_of(each.inputs[0])), None)


def _is_scalar(tensor: Any) -> bool:
    return isinstance(tensor, private.EagerTensor) and not private.rank_of(tensor) and tensor.dtype.is_floating
