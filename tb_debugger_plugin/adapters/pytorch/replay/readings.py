"""This notices a NaN or an Inf that may never reach an update.

A program that reads or tests a value waits for the device there anyway, so looking at it too costs little. An
evaluation batch's scalars are read once, when the next batch begins, in case the program only adds them up.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from ....agent.contract import Suspect
from ....schema.moment import Moment
from ..origins.sums import read_sums
from ..values import TorchValue, is_readable
from .entries import Entry, Held, Made

# For each test, this is the answer that means trouble. `eq` and `ne` are tests when they compare a tensor with itself.
_ALARMS = {"isnan": True, "isinf": True, "isfinite": False, "ne": True, "__ne__": True, "eq": False, "__eq__": False}
_NEGATIONS = ("__invert__", "logical_not", "bitwise_not")
_DEEPEST = 6


class Readings:
    """It reports at most one value for each batch."""

    def __init__(self, on_sighted: Callable[[Suspect, Hashable, Moment | None], None]) -> None:
        self.has_sighted = False
        self.has_sighted_any = False  # This holds for all the batches of the recording.
        self.is_loss_scaled = False  # Then overflowed gradients are routine, and so is all that is computed from them.
        self._on_sighted = on_sighted
        self._input_test: object = None

    def read(self, made: Made, tensor: Any, answer: object) -> None:
        if type(answer) is float and math.isfinite(answer):
            return
        # A batch that is skipped ahead of the model shows itself only by coming to the same test again.
        if self.has_sighted and self._input_test != made.entry.stack:
            return
        if self.is_loss_scaled and made.entry.needs_gradients:
            return
        if made.scalar is not None:
            suspects: Iterator[Made | Held] = iter([made])
        elif tensor.is_floating_point():
            suspects = iter([made] if is_readable(tensor) and TorchValue(tensor).flaws().nan else [])
        else:
            suspects = _tested(made.entry, bool(answer), _DEEPEST) if isinstance(answer, int) else iter(())
        for suspect in suspects:
            if _is_flawed(suspect) and not _was_flawed_before(suspect):
                self.has_sighted = False
                self.report(Suspect("value", _name(suspect), suspect), made.entry)
                self._input_test = made.entry.stack if isinstance(suspect, Held) else None
                return

    def look_over(self, entries: Sequence[Entry]) -> None:
        """A scalar that a later op turns into another has been dealt with there, or is found there."""
        if self.has_sighted:
            return
        used = {each for entry in entries if any(r.scalar is not None for r in entry.results) for each in entry.inputs}
        last = [each for entry in entries for each in entry.results if each.scalar is not None and each not in used]
        last = [each for each in last if is_readable(each.scalar) and not each.entry.needs_gradients]
        if last and not read_sums([TorchValue(each.scalar).raw for each in last], ()).are_finite:
            for each in filter(_is_flawed, last):
                if newest := _newly_flawed(each):
                    self.report(Suspect("value", _name(newest), newest), newest.entry, newest.entry.moment)

    def report(self, suspect: Suspect, entry: Entry, moment: Moment | None = None) -> None:
        if not self.has_sighted:
            self.has_sighted = self.has_sighted_any = True
            self._input_test = None
            self._on_sighted(suspect, tuple(entry.stack), moment)


def _tested(entry: Entry, answer: bool | None, depth: int) -> Iterator[Made | Held]:
    """Gives the values behind a truth value that the program has read, unless the answer shows them to be finite."""
    is_test = entry.name in _ALARMS and (entry.name.startswith("is") or entry.inputs[:1] == entry.inputs[1:])
    if is_test and answer not in (None, _ALARMS[entry.name]):
        return
    if entry.name in _NEGATIONS:
        answer = None if answer is None else not answer
    for each in entry.inputs if entry.role == "op" and depth else ():
        real = each.real()
        if real is not None and real.is_floating_point():
            # A trainer also tests scalars of its own, such as a best score that starts as Inf.
            if (is_test and real.dim()) or (isinstance(each, Made) and each.scalar is not None):
                yield each
        elif isinstance(each, Made):
            yield from _tested(each.entry, answer, depth - 1)


def _is_flawed(item: Made | Held) -> bool:
    real = item.real()
    return real is not None and is_readable(real) and bool(TorchValue(real).flaws())


def _flawed_scalars(item: Made) -> list[Made | Held]:
    scalars = (each for each in item.entry.inputs if (real := each.real()) is not None and not real.dim())
    return list(filter(_is_flawed, scalars)) if item.entry.role == "op" else []


def _newly_flawed(item: Made) -> Made | None:
    """A running total stays NaN once it is. Gives the scalar behind it that went bad in this batch, if one did."""
    pending = [item]
    for each in pending:
        if not (inputs := _flawed_scalars(each)):
            return each
        pending += [source for source in inputs if isinstance(source, Made) and source not in pending]
    return None


def _was_flawed_before(item: Made | Held) -> bool:
    return isinstance(item, Made) and item.scalar is not None and _newly_flawed(item) is None


def _name(item: Made | Held) -> str:
    return f"the result of {item.entry.name}" if isinstance(item, Made) else "the tensor that the program tested"
