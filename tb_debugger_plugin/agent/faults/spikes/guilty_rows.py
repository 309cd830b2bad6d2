"""The rows of a batch that carry a spike, found by running the pass with copies of others in their place."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...contract.reruns import Measure, RecordedPass
from ..trials import OutOfTrials, RowTrials, halves

_MOST_TRIALS = 96
_TRIAL_SECONDS = 20
_MOST_HALVINGS = 3  # If no eighth of the batch is calm, the excess is all over it.
_CALM_SHARE = 0.1
_LEAST_SHARE = 0.03  # Rows that carry less of the excess than this are not followed.


class Excess(NamedTuple):
    """The rows that carry `share` of what lies above the usual level, worst first."""

    rows: Sequence[int] = ()
    share: float = 0.0
    is_widespread: bool = False  # Then most rows have some, and `rows` has at most one of the worst.
    is_narrowed: bool = True  # Otherwise the trials ran out, and it is only known to be among `rows`.


def calm_level(usual: float, highest: float, whole: float) -> float:
    """Return the level up to which a batch has none of the excess of the `whole` one."""
    return max(highest, usual + _CALM_SHARE * (whole - usual))


def find_excess(recorded: RecordedPass, measure: Measure, whole: float, calm: float) -> Excess:
    """Find the rows that carry a spike. `whole` is the measure of the batch as it was.

    It finds a calm part of the batch, and then puts ever smaller groups of the other rows into that.
    """
    if (size := recorded.size) == 1:
        return Excess([0], 1.0)
    trials = RowTrials(recorded, _MOST_TRIALS, _TRIAL_SECONDS, gradients=measure != "loss")

    def trial(kept: Sequence[int], filler: Sequence[int]) -> float:
        result = trials.run(filler, besides=kept).of(measure)
        if result is None or not math.isfinite(result):
            raise OutOfTrials
        return result

    filler, level = list(range(size)), whole
    try:
        for _ in range(_MOST_HALVINGS):
            if level > calm and len(filler) > 1:
                level, filler = min((trial((), half), half) for half in halves(filler))
    except OutOfTrials:
        return Excess()
    is_calm, total = level <= calm, max(whole - level, math.ulp(0))
    found: dict[int, float] = {}
    groups = [(-total, [row for row in range(size) if row not in filler])]
    try:
        while groups and (is_calm or not found):
            if len(rows := groups[0][1]) == 1:
                found[rows[0]] = -heapq.heappop(groups)[0]
                continue
            parts = [(level - trial(half, filler), half) for half in halves(rows)]
            heapq.heappop(groups)
            # Without a calm part, the search only goes down into the worse half.
            for part in [each for each in parts if -each[0] >= _LEAST_SHARE * total] if is_calm else [min(parts)]:
                heapq.heappush(groups, part)
    except OutOfTrials:
        if not found:
            return Excess(groups[0][1], is_narrowed=False) if is_calm else Excess(is_widespread=True)
    rows, share = sorted(found, key=found.__getitem__, reverse=True), min(1.0, sum(found.values()) / total)
    if not is_calm or share < 0.5 or len(rows) > size / 2:
        return Excess(rows[:1], is_widespread=True)
    return Excess(rows, share)
