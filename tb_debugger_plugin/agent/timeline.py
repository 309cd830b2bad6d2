"""Each checked update's numbers. Older ones are merged into ever wider spans, which keep their peaks."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeGuard

from ..schema.origin import RecentStep
from ..schema.timeline import MOST_MARKS, Levels, Mark, StepSpan, Timeline

MOST_SPANS = 512
RECENT_STEPS = 100
_FOLDED_AT_ONCE = 256

Numbers: TypeAlias = tuple[int, float | None, float | None, float | None]  # The fields of a `RecentStep`.


class _Folded(NamedTuple):
    """The older updates. Every span but the last holds `width` of them."""

    spans: tuple[StepSpan, ...] = ()
    width: int = 1


class TimelineRecorder:
    """The run's timeline so far. The training thread adds to it, and any thread may read it."""

    def __init__(self) -> None:
        self.version = 0
        self._state: tuple[_Folded, list[Numbers]] = _Folded(), []  # The list has the updates that are in no span yet.
        self._marks: deque[Mark] = deque(maxlen=MOST_MARKS)
        self._marked = 0

    @property
    def latest(self) -> Sequence[Numbers]:
        """At least the last `RECENT_STEPS` updates, if there have been so many."""
        return self._state[1]

    def add(self, numbers: Numbers) -> None:
        folded, latest = self._state
        self.version += 1
        if latest and latest[-1][0] == numbers[0]:
            latest[-1] = joined(latest[-1], numbers)
        elif len(latest) < RECENT_STEPS + _FOLDED_AT_ONCE:
            latest.append(numbers)
        else:
            self._state = _fold(folded, latest[:_FOLDED_AT_ONCE]), [*latest[_FOLDED_AT_ONCE:], numbers]

    def mark(self, mark: Mark) -> None:
        self._marks.append(mark)
        self._marked += 1
        self.version += 1

    def recent(self) -> tuple[RecentStep, ...]:
        latest = self.latest[-RECENT_STEPS:]
        return tuple(RecentStep(step, *(each if is_known(each) else None for each in rest)) for step, *rest in latest)

    def timeline(self) -> Timeline:
        (folded, latest), marks = self._state, tuple(self._marks)
        return Timeline(_fold(folded, latest[:]).spans, self.recent(), marks, self._marked - len(marks))


def is_known(number: float | None) -> TypeGuard[float]:
    return number is not None and math.isfinite(number)


def joined(earlier: Numbers, later: Numbers) -> Numbers:
    """Join two parts of a step, which has several optimizers, or a compiled call for each of its passes."""
    losses, norms = (list(filter(is_known, (earlier[place], later[place]))) for place in (1, 2))
    rate = earlier[3] if is_known(earlier[3]) else later[3]
    return later[0], sum(losses) if losses else None, math.hypot(*norms) if norms else None, rate


def _fold(folded: _Folded, updates: Sequence[Numbers]) -> _Folded:
    spans, width = list(folded.spans), folded.width
    while updates:
        if len(spans) == MOST_SPANS and spans[-1].updates == width:
            spans, width = list(map(_merged, spans[::2], spans[1::2])), 2 * width
        room = width - spans[-1].updates if spans else 0
        some, updates = updates[: room or width], updates[room or width :]
        new = StepSpan(some[0][0], some[-1][0], len(some), *(_levels(some, place) for place in (1, 2, 3)))
        spans.append(_merged(spans.pop(), new) if room else new)
    return _Folded(tuple(spans), width)


def _levels(updates: Sequence[Numbers], place: int) -> Levels | None:
    known = [(number, each[0]) for each in updates if is_known(number := each[place])]
    if not known:
        return None
    return Levels(min(known)[0], sum(number / len(known) for number, _ in known), *max(known), len(known))


def _merged(one: StepSpan, other: StepSpan) -> StepSpan:
    levels = ((each.loss, each.gradient_norm, each.learning_rate) for each in (one, other))
    return StepSpan(one.first_step, other.last_step, one.updates + other.updates, *map(_merged_levels, *levels))


def _merged_levels(one: Levels | None, other: Levels | None) -> Levels | None:
    if one is None or other is None:
        return one or other
    count, higher = one.count + other.count, one if one.high > other.high else other
    mean = one.mean * (one.count / count) + other.mean * (other.count / count)
    return Levels(min(one.low, other.low), mean, higher.high, higher.peak_step, count)
