"""The program step: the framework's own count of updates, which differs from ours after a resume or in a sweep."""

import time
from collections.abc import Sequence

from .contract import Adapter, CountsUpdates
from .steps import Steps

_READ_EVERY_SECONDS = 1.0


class ProgramStep:
    """The distance between the two counts. It is kept, as reading the framework's may have to wait for a device."""

    def __init__(self, steps: Steps, adapters: Sequence[Adapter]) -> None:
        self._steps, self._adapters = steps, adapters
        self._offset = 0
        self._due = 0.0
        self._read_at = 0
        # A skipped update is a step of the program's loop. A trainer counts it, and an optimizer does not.
        self._unmatched_skips = self._uncounted_skips = 0

    def at(self, step: int) -> int | None:
        """Return the program's own number for our step, or None if it is the same."""
        return step + self._offset if self._offset and step + self._offset >= 0 else None

    def expire(self) -> None:
        self._due = 0.0

    def update_skipped(self) -> None:
        self._unmatched_skips += 1

    def read(self, at_once: bool) -> None:
        """Read the framework's count if that is due. Call it between updates, when both counts stand still."""
        now = time.monotonic()
        if not (at_once or now >= self._due) or not self._steps.has_optimizer:
            return
        self._due = now + _READ_EVERY_SECONDS
        optimizer, updates = self._steps.leader.current
        counts = (adapter.program_step(optimizer) for adapter in CountsUpdates.among(self._adapters))
        own_count = updates if self._steps.ends_at == "update" else None
        count = next((each for each in counts if each is not None), own_count)
        step = self._steps.moment.step
        lag = 0 if count is None else step + self._offset - self._uncounted_skips - count
        if 0 <= lag <= step - self._read_at + self._unmatched_skips:
            skips = min(lag, self._unmatched_skips)
            self._unmatched_skips -= skips
            self._uncounted_skips += skips
        else:  # The count has been loaded, or is another optimizer's.
            self._unmatched_skips = self._uncounted_skips = 0
        self._offset, self._read_at = 0 if count is None else count + self._uncounted_skips - step, step
