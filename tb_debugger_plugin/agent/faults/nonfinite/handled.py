"""The rule for whether the program has dealt with a NaN or an Inf by itself.

A value that later code turns into another has been dealt with there, or is found there. So only loose ends count: the
results that nothing else was computed from. A running total stays NaN once it is, so a bad end counts only if a value
behind it went bad in the ops at hand.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple


class Results(NamedTuple):
    """A framework's reading of its own values. They are told apart by identity."""

    is_flawed: Callable[[Any], bool]
    inputs_of: Callable[[Any], Iterable[Any]] = lambda value: ()  # Of the op that computed it, those of its own kind.
    is_computed: Callable[[Any], bool] = lambda value: True  # It came of the ops at hand, and was not merely read.

    def loose_ends(self, values: Sequence[Any]) -> list[Any]:
        """Return those of the values from which no other was computed."""
        used = {id(each) for value in values for each in self.inputs_of(value)}
        return [each for each in values if id(each) not in used]

    def first_unhandled(self, ends: Iterable[Any]) -> Any:
        """Return the value that newly went bad behind one of the loose ends, or None if the program dealt with all."""
        pending = list(filter(self.is_flawed, ends))
        met = set(map(id, pending))
        for value in pending:
            if not self.is_computed(value):
                continue
            inputs = list(filter(self.is_flawed, self.inputs_of(value)))
            if not inputs:
                return value
            pending += [each for each in inputs if id(each) not in met]
            met.update(map(id, inputs))
        return None
