"""Training whose gradients the debugger does not see, which shows in weights that keep changing with no pass."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ....agent.contract import Agent
from .call import Call
from .models import Reference, references_to

_BY_VJP = "A gradient that may train weights is built from jax.vjp or a Jacobian, where the debugger cannot check it."
_BY_A_CALL = "The function {} keeps changing the weights with no gradient that the debugger can check."
_CHANGES = 3  # Fewer may be a projection, or a checkpoint's conversion.
_MOST_FOLLOWED = 64


class UnseenTraining:
    """Follows those weights by their shapes, and reports a gap once they have changed."""

    def __init__(self, agent: Agent) -> None:
        self.followed: dict[Hashable, tuple[Reference, int]] = {}  # An array of each, and how often it has changed.
        self._agent = agent

    def pass_began(self, weights: Sequence[Any]) -> None:
        """Forget the changes that this pass's training may explain."""
        shapes = _shapes_of(weights)
        self.followed = {key: each for key, each in self.followed.items() if type(key) is tuple and key != shapes}

    def called(self, call: Call) -> None:
        function = call.function
        for tap in function.pulled:
            if tap.is_carried:
                self._agent.report_gap("vjp", _BY_VJP)
            elif places := tap.arguments():
                self.pulled([call.arguments[place] for place in sorted(places)])
        if moved := function.roles.moved:
            replaced = (known := self.followed.get(function)) is None or known[0]() is None
            if self._changes(function, call.arguments[min(moved)], counts=replaced) >= _CHANGES:
                self._agent.report_gap("changes", _BY_A_CALL.format(function.name))

    def pulled(self, weights: Sequence[Any]) -> None:
        """Note what `jax.vjp` or the like differentiates. Once may be only for looking at."""
        if self._changes(_shapes_of(weights), weights[-1], counts=True):
            self._agent.report_gap("vjp", _BY_VJP)

    def _changes(self, key: Hashable, array: Any, counts: bool) -> int:
        before, count = self.followed.get(key, (lambda: array, 0))
        count += counts and before() is not array
        if key in self.followed or len(self.followed) < _MOST_FOLLOWED:
            self.followed[key] = references_to([array])[0], count
        return count


def _shapes_of(weights: Sequence[Any]) -> Hashable:
    return tuple(sorted(map(np.shape, weights)))
