"""The layers' scales and the size of the updates over a run's samples, to explain a spike by."""

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from ...schema.health import HealthSample
from ..timeline import is_known

FACTOR = 3  # A tensor has left its usual range if it is so many times above it.
_DRIFT, _FURTHER_DRIFT = 1.5, 1.2
_MOST_SAMPLES = 48
_LATELY = 3


class Departure(NamedTuple):
    """A tensor whose root mean square was last in its usual range at step `after`, and is above it `since`."""

    name: str
    after: int
    since: int
    usual: float
    scale: float  # The latest that is known.
    step: int  # It is of this step.


class _Entry(NamedTuple):
    step: int
    scales: Mapping[str, float]
    update_ratio: float | None


class History:
    """The run's samples. The older half is thinned out whenever it is full, so it reaches back to the start."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    @property
    def has_layers(self) -> bool:
        return any(each.scales for each in self._entries)

    def add(self, sample: HealthSample, inputs: Mapping[str, float]) -> None:
        updated = [each for each in sample.weights if each.update_norm is not None]
        norm = math.hypot(*(each.norm for each in updated))
        ratio = math.hypot(*(each.update_norm or 0 for each in updated)) / norm if norm else None
        entries = self._entries
        scales = {**inputs, **{each.name: each.scale for each in sample.layers}}
        # A NaN is no part of a usual range, and cannot be compared with one.
        entries.append(_Entry(sample.step, {name: each for name, each in scales.items() if is_known(each)}, ratio))
        if len(entries) > _MOST_SAMPLES:
            del entries[1 : _MOST_SAMPLES // 2 : 2]

    def steps_to_double(self, is_followed: bool) -> float:
        """Return how soon the fastest layer will have doubled if it grows on as it has since the sample before.

        A little growth is only noise, unless the layers are being followed closely already.
        """
        if len(self._entries) < 2:
            return math.inf
        earlier, latest = self._entries[-2:]
        ratios = (scale / before for name, scale in latest.scales.items() if (before := earlier.scales.get(name)))
        growth = max(filter(math.isfinite, ratios), default=0)
        is_growing = growth > (_FURTHER_DRIFT if is_followed else _DRIFT)
        return (latest.step - earlier.step) / math.log2(growth) if is_growing else math.inf

    def update_ratios(self) -> list[tuple[int, float]]:
        return [(each.step, ratio) for each in self._entries if is_known(ratio := each.update_ratio) and ratio]

    def first_departure(self, step: int, now: Mapping[str, float], is_sudden: bool) -> Departure | None:
        """Return the tensor that left its range first, or ran first of several. `now` has this step's scales.

        A sudden change is judged against the latest samples, and any other against the run as a whole.
        """
        entries = [each for each in self._entries if each.step < step] + ([_Entry(step, now, None)] if now else [])
        found = []
        for name in entries[-1].scales if entries else ():
            points = [(each.step, each.scales[name]) for each in entries if name in each.scales]
            if len(points) > 1 and (
                usual := max(s for _, s in points[-1 - _LATELY : -1]) if is_sudden else _typical(points)
            ):
                last_usual = max(place for place, (_, scale) in enumerate(points) if scale <= FACTOR * usual)
                if last_usual < len(points) - 1:
                    after, since = points[last_usual][0], points[last_usual + 1][0]
                    found.append(Departure(name, after, since, usual, points[-1][1], points[-1][0]))
        return min(found, key=lambda each: each.since, default=None)


def _typical(points: list[tuple[int, float]]) -> float:
    """Return the median over the run's steps, in which each sample stands for those until the next."""
    first, last = points[0][0], points[-1][0]
    steps = [first + (last - first) * share / 16 for share in range(16)]
    return statistics.median_low(next(scale for at, scale in reversed(points) if at <= step) for step in steps)
