"""This works out which examples of a batch are behind a fault, and says so in a sentence."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ...schema.origin import Example, Examples
from ...tensors.dtypes import Array, real
from .origins import TracedOp, listed

_MOST_TRIALS = 24
_TRIAL_SECONDS = 30
_MOST_LISTED = 1_000

# It runs the pass again with row `rows[i]` of the batch in the place of row i, and says whether the fault comes
# again. It gives None if the pass could not be run so.
Trial: TypeAlias = Callable[[Sequence[int]], bool | None]


class Blame(NamedTuple):
    """These rows are behind the fault, worst first. Without any, `why_not` completes "No example is named: "."""

    rows: Sequence[int] = ()
    why_not: str = ""


def unknown(why: str) -> Examples:
    return Examples(f"No example is named: {why}.")


def described(
    blame: Blame,
    indices: Sequence[int | None] | None,
    source: str,
    *,
    part: int = 0,
    parts: int = 1,
    tensor: str = "",
    axis: int = 0,
    labels: str = "",
) -> Examples:
    """`indices` has each row's index in the data set that `source` names. Without them, `source` says why."""
    if not blame.rows:
        return unknown(blame.why_not)
    found = tuple(Example(row, indices[row] if indices else None) for row in blame.rows[:_MOST_LISTED])
    place = f"{listed('row', blame.rows)} of the batch" + (f" in pass {part} of this step" if part or parts > 1 else "")
    if indices:
        numbers = ["?" if indices[row] is None else indices[row] for row in blame.rows]
        text = f"It is in {listed('example', numbers)} of {source}, which is {place}."
    else:
        text = f"It is in {place}. Its place in the data set is not known: {source}."
    return Examples(text, found, part, tensor, axis, labels)


def blame(chain: Sequence[TracedOp], size: int, trial: Trial | None) -> Blame:
    """Shapes suggest which rows the origin's bad elements belong to, and running without those rows settles it."""
    origin = chain[0]
    if origin.received:
        return Blame(why_not="it came from another rank's batch")
    if origin.is_data or origin.phase == "optimizer":
        return Blame(why_not="it began in the weights, not in the batch")
    if size == 1:
        return Blame([0])
    guesses = sorted(_guesses(chain, size), key=len)
    if trial is not None and (found := _Search(trial, size).run(guesses)) is not None:
        return found
    if len({frozenset(each) for each in guesses}) == 1 and origin.output and origin.output.shape[:1] == (size,):
        return Blame(guesses[0]) if len(guesses[0]) < size or origin.phase == "input" else _EVERY_ROW
    return Blame(why_not="the origin's values cannot be matched with rows of the batch")


_EVERY_ROW = Blame(why_not="every row of the batch leads to it, so look at the weights or the code")


def _guesses(chain: Sequence[TracedOp], size: int) -> Iterator[list[int]]:
    """Gives the bad rows for each way in which the batch could lie along an axis, also merged with another."""
    output = chain[0].output
    if output is None or chain[0].output_overwritten:
        return
    is_bad = ~np.isfinite(real(output.numpy()))
    for axis, length in enumerate(is_bad.shape):
        if length and not length % size:
            counts = is_bad.sum(tuple(each for each in range(is_bad.ndim) if each != axis))
            yield _worst_first(counts.reshape(size, -1).sum(1))
            if length > size:
                yield _worst_first(counts.reshape(-1, size).sum(0))


def _worst_first(counts: Array) -> list[int]:
    return [int(row) for row in np.argsort(-counts, kind="stable") if counts[row]]


class _Unsettled(Exception):
    """A trial has failed, or there have been too many."""


class _Search:
    """It runs the pass again on some of its rows, with copies of those in the place of the others."""

    def __init__(self, trial: Trial, size: int) -> None:
        self._trial, self._size = trial, size
        self._left, self._deadline = _MOST_TRIALS, time.monotonic() + _TRIAL_SECONDS

    def run(self, guesses: list[list[int]]) -> Blame | None:
        every = range(self._size)
        try:
            for guess in guesses:
                if 0 < len(guess) < self._size and not self._recurs([row for row in every if row not in guess]):
                    return Blame(guess)
            half = math.ceil(self._size / 2)
            found = self._among(list(every[:half])) + self._among(list(every[half:]))
        except _Unsettled:
            return None
        if len(found) == self._size:
            return _EVERY_ROW
        if found and not self._recurs([row for row in every if row not in found], is_last=True):
            return Blame(found)
        return Blame(why_not="it takes the batch as a whole, and no row leads to it alone")

    def _among(self, rows: list[int]) -> list[int]:
        if not self._recurs(rows):
            return []
        return rows if len(rows) == 1 else self._among(rows[: len(rows) // 2]) + self._among(rows[len(rows) // 2 :])

    def _recurs(self, kept: list[int], is_last: bool = False) -> bool:
        self._left -= 1
        if not is_last and (self._left < 0 or time.monotonic() > self._deadline):
            raise _Unsettled
        stays = set(kept)
        recurs = self._trial([row if row in stays else kept[row % len(kept)] for row in range(self._size)])
        if recurs is None and not is_last:
            raise _Unsettled
        return recurs is not False
