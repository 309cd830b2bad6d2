"""Trials: a recorded pass, run again on other rows of its batch or on an earlier batch."""

import time
from collections.abc import Sequence

import numpy as np

from ...tensors.dtypes import Array
from ..contract.reruns import Outcome, RecordedPass

_MOST_NAMED = 5


def would_run_twice(name: str) -> str:
    """Return why a replay has stopped short of using this thing."""
    return f"it uses {name}, which cannot be restored and would run twice"


def ran_twice(names: Sequence[str]) -> str:
    """Return the sentence about what a replay has used a second time, or nothing if there is no such thing."""
    listed = ", ".join(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)
    return f"In the replay, {listed} ran twice. That cannot be undone, so no trials were run." if names else ""


class OutOfTrials(Exception):
    """A trial has failed, or there have been too many."""


class RowTrials:
    """Runs a pass on some of its rows, with copies of those in the place of the others, within a budget."""

    def __init__(self, recorded: RecordedPass, most: int, seconds: float, gradients: bool = False) -> None:
        self._recorded = recorded
        self._gradients = gradients
        self._batch = recorded.rows(recorded.size)
        self._left = most
        self._deadline = time.monotonic() + seconds

    def run(self, filler: Sequence[int], besides: Sequence[int] = ()) -> Outcome:
        """Leave both sets of rows in their places, and fill the other places from the first. Raise `OutOfTrials`."""
        self._left -= 1
        if self._left < 0 or time.monotonic() > self._deadline:
            raise OutOfTrials
        order, stays = np.resize(np.array(filler, int), self._recorded.size), [*filler, *besides]
        order[stays] = stays
        outcome = self._recorded.run([each[order] for each in self._batch], gradients=self._gradients)
        if outcome is None:
            raise OutOfTrials
        return outcome


def kept_batch(recorded: RecordedPass | None, most_bytes: int) -> list[Array]:
    """Copy as many of the pass's rows as fit, which may be none."""
    if recorded is None or not (recorded.can_run and recorded.size):
        return []
    row_bytes = sum(each.nbytes for each in recorded.rows(1))
    count = min(recorded.size, most_bytes // max(1, row_bytes))
    return recorded.rows(count) if count else []


def run_on(recorded: RecordedPass, kept: Sequence[Array], gradients: bool) -> Outcome | None:
    """Run the pass on a batch that is filled with the kept rows. Their lengths may differ, and then it may fail."""
    if [(each.dtype, each.ndim) for each in kept] != [(each.dtype, each.ndim) for each in recorded.rows(1)]:
        return None
    return recorded.run([each[np.arange(recorded.size) % len(each)] for each in kept], gradients=gradients)


def halves(rows: list[int]) -> list[list[int]]:
    return [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
