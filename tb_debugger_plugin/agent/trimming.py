"""Giving freed memory back to the system while a fault is explained.

glibc seldom fits an aligned block into the gap that an equal one has left, once something small lives beside it. So
each replay would add its tensors to the process's memory for good, though it frees them all.
"""

import ctypes
import mmap
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

from ..tensors.limits import MIB

_GROWTH_BYTES = 4 * MIB
_SECONDS_BETWEEN_LOOKS = 0.001
_SIZES = Path("/proc/self/statm")


class Trimmer:
    """Trims the heap whenever the process has grown. Where the allocator is not glibc's, it does nothing."""

    def __init__(self) -> None:
        self._level = 0  # The process took this much after the latest trim, or at some time since.
        self._due = 0.0

    def trim(self) -> None:
        """It is cheap enough to call at every op of a replay."""
        if time.monotonic() < self._due or not (release := _malloc_trim()):
            return
        if (size := _resident_bytes()) > self._level + _GROWTH_BYTES:
            release(0)
            self._level = _resident_bytes()
        else:
            self._level = min(self._level, size)
        self._due = time.monotonic() + _SECONDS_BETWEEN_LOOKS


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if _SIZES.exists() else None


def _resident_bytes() -> int:
    return int(_SIZES.read_bytes().split()[1]) * mmap.PAGESIZE
