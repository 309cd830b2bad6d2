"""Giving the memory that the debugger's own work has freed back to the system."""

import ctypes
import sys

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Release what glibc would keep unused: freed memory between small objects or in another thread's arena."""
    if _malloc_trim:
        _malloc_trim(0)
