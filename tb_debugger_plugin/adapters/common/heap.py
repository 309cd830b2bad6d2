"""This gives the memory that the debugger's own work has freed back to the system."""

import ctypes
import sys

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """glibc keeps freed memory that lies between small objects or in another thread's arena, unused."""
    if _malloc_trim:
        _malloc_trim(0)
