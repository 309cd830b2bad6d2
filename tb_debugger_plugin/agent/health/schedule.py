"""The steps that Health samples, picked so that it costs a fixed share of the run's time."""

import math
import time
from collections.abc import Sequence

from ..timeline import Numbers, is_known

FIRST_IN_A_ROW = 4  # These are enough for a rule to fire, so that findings come at once.

_VIEWED_SHARE = 0.02
_SHORTEST_GAP_SECONDS = 0.1
_BACKGROUND_SHARE = 0.005
_SHORTEST_GAP_STEPS = 16
_ROUND_STEPS = 1000
_MOST_EXTRAS = 24
_STEPS_COMPARED = 32


class Schedule:
    """When to sample: by the clock while the view is open, and else by steps, which are free to compare."""

    def __init__(self) -> None:
        self.due_step = 0  # No background sample is wanted before this step.
        self.is_extra = False  # The latest sample was asked for by `hurry`.
        # An update with a gradient norm or a learning rate above these is a reason to hurry.
        self.norm_to_watch = self.rate_to_watch = math.inf
        self._is_viewed = False
        self._taken = 0  # This counts from when the view was opened, or else from when the check was armed.
        self._first_step = self._last_step = self._regular_step = 0
        self._began = self._ended = self._due_time = self._step_seconds = 0.0
        self._extras = _MOST_EXTRAS  # So many more can be asked for. Each regular sample earns one.

    def takes(self, step: int, is_viewed: bool, is_armed: bool) -> bool:
        """Return whether to sample the step that begins."""
        if (is_viewed and not self._is_viewed) or not (is_viewed or is_armed):
            self._taken = self.due_step = 0
        self._is_viewed, now = is_viewed, time.monotonic()
        is_due = self._taken < FIRST_IN_A_ROW or (now >= self._due_time if is_viewed else step >= self.due_step)
        if not (is_due and (is_viewed or is_armed)):
            return False
        if not self._taken:
            self._first_step = step
        elif (between := step - self._last_step - 1) > 0:
            self._step_seconds = (now - self._ended) / between
        self.is_extra = self._taken >= FIRST_IN_A_ROW and not is_viewed and step < self._regular_step
        self._extras = max(0, self._extras - 1) if self.is_extra else min(_MOST_EXTRAS, self._extras + 1)
        self._began, self._last_step = now, step
        return True

    def sampled(self, measuring_seconds: float, updates: Sequence[Numbers]) -> None:
        """Plan the next sample. The hooks have cost time besides the measuring, which shows in the step's length."""
        self._taken, self._ended = self._taken + 1, time.monotonic()
        self._due_time = self._ended + max(_SHORTEST_GAP_SECONDS, measuring_seconds / _VIEWED_SHARE)
        latest = updates[-_STEPS_COMPARED:]
        norms, rates = (filter(is_known, [each[place] for each in latest]) for place in (2, 3))
        self.norm_to_watch, self.rate_to_watch = (2 * max(each, default=0) or math.inf for each in (norms, rates))
        if not self.is_extra:
            step, usual = self._last_step, self._step_seconds
            cost = max(measuring_seconds, self._ended - self._began - usual)
            affordable = max(_SHORTEST_GAP_STEPS, round(cost / _BACKGROUND_SHARE / usual)) if usual else _ROUND_STEPS
            self._regular_step = min(step + affordable, self._next_fixed(step))
        self.due_step = self._regular_step if self._taken >= FIRST_IN_A_ROW else 0

    def _next_fixed(self, step: int) -> int:
        """Return the next step that is sampled at any cost, so that a short run gets some, and ranks share some."""
        doubled = self._first_step + max(2 * FIRST_IN_A_ROW, 1 << (step - self._first_step).bit_length())
        return min(doubled, (step // _ROUND_STEPS + 1) * _ROUND_STEPS)

    @property
    def is_fixed(self) -> bool:
        """Whether every rank that was armed at the same step has taken the latest sample too."""
        step = self._last_step
        return step - self._first_step < FIRST_IN_A_ROW or step == self._next_fixed(step - 1)

    def hurry(self, step: int) -> None:
        """Ask for a sample by this step, because something is amiss, unless too many have been asked for lately."""
        if self._extras:
            self.due_step = min(self.due_step, step)
