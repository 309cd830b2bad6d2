"""The limits at which a loss that has learnt is back at about its untrained level."""

from collections import deque
from itertools import pairwise
from math import inf
from statistics import median_low

from .stretches import Stretch

FIRST_STEPS = 3  # The median of so many losses is the untrained level.
NEAR = 0.7  # From this share of that level on, a loss is back at it.
# It must also stand out, by a factor that grows with the noise. A young run may not have shown all of its tasks.
NOISE_POWER, LEAST_FACTOR, YOUNG_FACTOR, LARGEST_FACTOR = 4, 2.5, 10.0, 20.0
LATELY_FACTOR, KNOWN_FACTOR = 5.0, 2.0
USUAL_FACTOR = 10.0  # Noise seldom makes a streak, so for one this multiple of the usual loss is enough.
DROP_FACTOR = 10.0  # A loss that drops so far in one step has not learnt. It was that of a task which may return.
CLIMB_BLOCKS = 3  # A climb lifts the limit along with it, so it is held to the lowest limit of so many blocks.
# A loss that is this steady and this high is a mean over many errors, in which no single example stands out.
AVERAGED_NOISE, AVERAGED_SHARE = 1.5, 0.1
# A model that is sure and wrong pays about so many nats for one example, kept between these multiples of the level.
HARD_NATS, HARD_FACTORS = 20.0, (8.0, 20.0)


class Untrained:
    """One loss's untrained level, and the limits that follow from it. They are those of a sensitivity of 1."""

    def __init__(self) -> None:
        self._level, self._has_begun = 0.0, False  # The level stays 0 if the first losses gave no scale.
        self._known = 0.0  # The run is taken to have a task or a hard example with this loss.
        self._last = 0.0
        self._is_averaged = False
        self._jump = inf
        self._climbs: deque[tuple[float, Stretch]] = deque(maxlen=CLIMB_BLOCKS)

    def note(self, losses: list[float]) -> None:
        """Take in a block's losses. The first block has the level, and a later opening only a trained model's."""
        if not self._has_begun:
            self._level, self._has_begun = max(0.0, median_low(losses[:FIRST_STEPS])), True
        for before, after in pairwise([self._last, *losses]):
            if before > DROP_FACTOR * after and before >= NEAR * self._level:
                self.excuse(before)
        self._last = losses[-1]

    def forget(self) -> None:
        self._climbs.clear()

    def consider(self, latest: Stretch, lately: Stretch, is_young: bool) -> None:
        """Work out the limit from the `latest` blocks, since a loss that is still falling was far higher `lately`."""
        level, jump, climb = self._level, inf, inf
        if lately.lowest >= 0 and 0 < LEAST_FACTOR * latest.highest <= level:
            least = YOUNG_FACTOR if is_young else LEAST_FACTOR
            factor = min(max(min(latest.noise, LARGEST_FACTOR) ** NOISE_POWER, least), LARGEST_FACTOR)
            floor = max(NEAR * level, least * latest.highest, LEAST_FACTOR * lately.highest)
            jump = max(floor, factor * latest.highest, 0 if is_young else min(factor, LATELY_FACTOR) * lately.highest)
            climb = min(jump, max(floor, USUAL_FACTOR * latest.usual))
        self._jump = jump
        self._climbs.append((climb, lately))
        self._is_averaged = latest.noise <= AVERAGED_NOISE and latest.usual >= AVERAGED_SHARE * level

    def excuse(self, loss: float) -> None:
        self._known = max(self._known, loss)

    def limit(self, is_climb: bool) -> tuple[float, Stretch]:
        """Return the limit for a jump or for a climb, and the stretch that it goes by."""
        limit, stretch = min(self._climbs, key=lambda each: each[0]) if is_climb else (self._jump, self._climbs[-1][1])
        return max(limit, KNOWN_FACTOR * self._known), stretch

    def hardest_example(self) -> float:
        """Return the most that one hard example of a healthy run may add to the sum of a batch's losses."""
        least, most = (each * self._level for each in HARD_FACTORS)
        return 0.0 if self._is_averaged else min(max(HARD_NATS, least), most)
