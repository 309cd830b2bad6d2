"""Which examples of a batch are behind a fault, and the sentence that says so."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from ...schema.origin import Example, Examples
from ...tensors.dtypes import Array, real
from ..contract.reruns import NO_ROWS, RecordedPass, RowSources
from .nonfinite.origins import TracedOp, listed
from .trials import OutOfTrials, RowTrials, halves

_MOST_TRIALS = 32
_MOST_SPLITS = 12  # By then the fault has come with every eighth of the batch.
_TRIAL_SECONDS = 30
_MOST_LISTED = 1_000
_OPENING = "It is in"


class Blame(NamedTuple):
    """The rows behind a fault, worst first. Without any, `why_not` completes "No example is named: "."""

    rows: Sequence[int] = ()
    why_not: str = ""


def unknown(why: str) -> Examples:
    return Examples(f"No example is named: {why}.")


def find(recorded: RecordedPass, chain: Sequence[TracedOp], is_sure: bool = True, axis: int = 0) -> Examples:
    """Name the examples behind the fault with this chain. The rows lie along `axis` of the model's input."""
    if why_not := (recorded.why_no_example if recorded.size else NO_ROWS):
        return unknown(why_not)
    found = blame_rows(recorded, chain, axis) if is_sure else Blame(why_not="the origin is not known for sure")
    return named(found.rows, recorded.row_sources(found.rows)) if found.rows else unknown(found.why_not)


def named(rows: Sequence[int], sources: RowSources) -> Examples:
    """Return these rows, worst first, as examples of their data set."""
    indices, source, part, parts, tensor, axis, labels = sources
    found = tuple(Example(row, indices[row] if indices else None) for row in rows[:_MOST_LISTED])
    place = f"{listed('row', rows)} of the batch" + (f" in pass {part} of this step" if part or parts > 1 else "")
    if indices:
        numbers = ["?" if indices[row] is None else indices[row] for row in rows]
        text = f"{_OPENING} {listed('example', numbers)} of {source}, which is {place}."
    else:
        text = f"{_OPENING} {place}. Its place in the data set is not known: {source}."
    return Examples(text, found, part, tensor, axis, labels)


def reworded(found: Examples, opening: str) -> Examples:
    """Return the same examples, in a sentence that begins with other words than "It is in"."""
    return structs.replace(found, text=found.text.replace(_OPENING, opening, 1))


def blame_rows(recorded: RecordedPass, chain: Sequence[TracedOp], axis: int = 0) -> Blame:
    """Find the guilty rows. Shapes suggest which hold the origin's bad elements, and trials settle it."""
    size = recorded.size
    origin = chain[0]
    if origin.received:
        return Blame(why_not="it came from another rank's batch")
    if origin.is_data or origin.phase == "optimizer":
        return Blame(why_not="it began in the weights, not in the batch")
    if size == 1:
        return Blame([0])
    output = None if origin.output_overwritten else origin.output
    is_bad = ~np.isfinite(real(output.numpy())) if output else np.zeros((), bool)
    guesses = sorted(_guesses(is_bad, size), key=len)
    plain = _plain_guess(is_bad, size, axis, [] if origin.entered else guesses)
    if origin.entered and len(plain) == size:
        return Blame(plain)
    if recorded.can_run and (found := _Search(recorded).run(guesses)) is not None:
        return found
    return _EVERY_ROW if len(plain) == size else Blame(plain) if plain else _UNMATCHED


_EVERY_ROW = Blame(why_not="every row of the batch leads to it, so look at the weights or the code")
_UNMATCHED = Blame(why_not="the origin's values cannot be matched with rows of the batch")
_AS_A_WHOLE = Blame(why_not="it takes the batch as a whole, and no row leads to it alone")
_WIDESPREAD = Blame(why_not="rows all over the batch lead to it, so look at the weights or the code")


def _plain_guess(is_bad: Array, size: int, axis: int, guesses: list[list[int]]) -> list[int]:
    """Return the bad rows if the output has them where the input does, and no other axis singles out different ones."""
    if is_bad.shape[axis : axis + 1] != (size,):
        return []
    rows = _worst_first(np.moveaxis(is_bad, axis, 0).reshape(size, -1).sum(1))
    return rows if all(len(each) == size or set(each) == set(rows) for each in guesses) else []


def _guesses(is_bad: Array, size: int) -> Iterator[list[int]]:
    """Return the bad rows for each way in which the batch could lie along an axis, also merged with another."""
    for axis, length in enumerate(is_bad.shape):
        if length and not length % size:
            counts = is_bad.sum(tuple(each for each in range(is_bad.ndim) if each != axis))
            yield _worst_first(counts.reshape(size, -1).sum(1))
            if length > size:
                yield _worst_first(counts.reshape(-1, size).sum(0))


def _worst_first(counts: Array) -> list[int]:
    return [int(row) for row in np.argsort(-counts, kind="stable") if counts[row]]


class _Search:
    """A search for the rows without which the fault does not come again."""

    def __init__(self, recorded: RecordedPass) -> None:
        self._size = recorded.size
        self._trials = RowTrials(recorded, _MOST_TRIALS, _TRIAL_SECONDS)

    def run(self, guesses: list[list[int]]) -> Blame | None:
        """Return None if the trials say nothing, either for or against the guesses."""
        every, is_refuted = list(range(self._size)), False
        try:
            if not self._recurs(every):
                return None
            for guess in {frozenset(each): each for each in guesses if 0 < len(each) < self._size}.values():
                if not self._recurs(clean := self._without(guess)):
                    return self._narrowed(guess, clean)
                is_refuted = True
            return self._by_halves(is_everywhere=any(len(each) == self._size for each in guesses[:1]))
        except OutOfTrials:
            return _UNMATCHED if is_refuted else None

    def _by_halves(self, is_everywhere: bool) -> Blame:
        """Bisect the batch, from rows that are clean together: copies of a single row may be a fault of their own."""
        every = list(range(self._size))
        pending, clean = [every], None
        for rows in pending:
            parts = halves(rows) if len(rows) > 1 else []
            if clean := next((half for half in parts if not self._recurs(half)), None):
                break
            if len(pending) > (2 if is_everywhere else _MOST_SPLITS):
                return _WIDESPREAD
            pending += parts
        if not clean:
            return _EVERY_ROW
        found = self._among(self._without(clean), clean, is_known=True)
        return Blame(found) if found and not self._recurs(self._without(found)) else _AS_A_WHOLE

    def _narrowed(self, guess: list[int], clean: list[int]) -> Blame:
        """Clear the rows of a guess whose values do no harm. If the trials run out, the rest go as those did."""
        found = []
        for place, row in enumerate(guess if len(guess) > 1 else ()):
            try:
                found += [row] if self._recurs([*clean, row]) else []
            except OutOfTrials:
                return Blame(guess) if len(found) == place else Blame(found) if found else _UNMATCHED
        return Blame(guess) if len(guess) == 1 else Blame(found) if found else _AS_A_WHOLE

    def _among(self, rows: list[int], clean: list[int], is_known: bool = False) -> list[int]:
        """Return those that bring the fault back when they join the clean ones. `is_known` says that some do."""
        if not (is_known or self._recurs([*clean, *rows])):
            return []
        if len(rows) == 1:
            return rows
        first = self._among(rows[: len(rows) // 2], clean)
        return first + self._among(rows[len(rows) // 2 :], clean, is_known=not first)

    def _without(self, rows: list[int]) -> list[int]:
        return sorted(set(range(self._size)) - set(rows))

    def _recurs(self, kept: list[int]) -> bool:
        return self._trials.run(kept).has_fault
