"""What the updates ahead of a spike say of the weights, where no trial does."""

from collections.abc import Sequence

from ....schema.timeline import Timeline
from ...timeline import RECENT_STEPS, Numbers, is_known
from .normal import RATE_FACTOR

_LOSS, _NORM, _RATE = 1, 2, 3
_LAST_STEPS = 10


def rates(latest: Sequence[Numbers]) -> tuple[float, float]:
    """Return the present learning rate, and that of `RECENT_STEPS` ago. Both are 0 if the rate is not known."""
    known = _known(latest[-RECENT_STEPS:], _RATE)
    return (known[-1], known[0]) if known else (0.0, 0.0)


def top_rate(timeline: Timeline) -> float:
    return max((each.learning_rate.high for each in timeline.spans if each.learning_rate), default=0.0)


def was_calm(latest: Sequence[Numbers], last_applied: int | None, is_in_streak: bool) -> bool:
    """Return whether the last update that was applied was like those before it, and so cannot have spoilt the weights.

    Without a learning rate that takes a healthy update since the last fault, which shows that the weights still work.
    """
    applied = [each for each in latest if last_applied is not None and each[0] <= last_applied][-RECENT_STEPS:]
    before, last = applied[:-_LAST_STEPS], applied[-1:]
    for place in (_LOSS, _NORM):
        usual, now = _known(before, place), _known(last, place)
        if usual and now and now[0] > 2 * max(usual) - min(usual):
            return False
    if usual := _known(before, _RATE):
        return max(_known(applied[-_LAST_STEPS:], _RATE), default=0) <= RATE_FACTOR * max(usual)
    return bool(before) and not is_in_streak


def _known(updates: Sequence[Numbers], place: int) -> list[float]:
    return [number for each in updates if is_known(number := each[place])]
