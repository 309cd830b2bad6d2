"""The numbered log of a program's pauses, which each reader follows at its own pace."""

from collections import deque
from typing import TypeAlias

from msgspec import Struct

from ..tensors import limits
from ..tensors.dtypes import Array

RunKey: TypeAlias = tuple[str, str, str]  # Feeds, fetches, targets.


class PausedAt(Struct, frozen=True):
    """The tensor that a pause was at."""

    name: str
    device: str
    is_scope: bool
    dtype: str
    shape: tuple[int, ...]
    small_value: Array | None


class Pause(Struct, frozen=True):
    """One entry of the log, as the classic `comm` route tells it."""

    time: float
    run_key: RunKey
    tensor: PausedAt | None


class Dropped(LookupError):
    """The error for an entry that has left the log."""


class PauseLog:
    """The latest pauses, up to a bound."""

    def __init__(self) -> None:
        self._pauses: deque[Pause] = deque(maxlen=limits.MESSAGES)
        self._count = 0

    def append(self, pause: Pause) -> None:
        self._pauses.append(pause)
        self._count += 1

    def at(self, position: int) -> Pause | None:
        """Return the pause at a position counted from 1, or None if it has not happened yet."""
        first = self._count - len(self._pauses) + 1
        if position < first:
            raise Dropped(f"message {position} was dropped; the oldest one kept is {first}")
        return self._pauses[position - first] if position <= self._count else None
