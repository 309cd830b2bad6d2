"""Meeting the return of the user's running functions, while their variables are still alive.

From Python 3.11 on, a frame object that nobody holds is freed just ahead of its function's variables. So whatever only
the frame refers to is finalized then. That costs nothing while the function runs, and keeps nothing alive.
"""

import inspect
import sys
import time
from collections.abc import Callable
from types import FrameType

from ....agent.stacks import is_users

# A function that made several steps is watched again: so often at any cost, and then for this share of its time.
_FREE_RETURNS = 32
_SHARE = 0.01


class Returns:
    """Calls `on_return` as each watched function returns."""

    def __init__(self, on_return: Callable[[], None], count_steps: Callable[[], int]) -> None:
        self.is_due = False  # A long function has returned, and the next training may be in another.
        self.count_steps = count_steps
        self._on_return = on_return
        self._returns = 0

    def watch(self) -> None:
        """Watch the functions on the stack, but for any that a tracer has."""
        self.is_due = False
        frame: FrameType | None = sys._getframe()
        while frame:
            code = frame.f_code
            is_free = frame.f_trace is None or (type(frame.f_trace) is _Sentinel and frame.f_trace.returns is not self)
            if is_free and code.co_flags & inspect.CO_OPTIMIZED and is_users(code.co_filename):
                frame.f_trace = _Sentinel(self)
            frame = frame.f_back

    def returned(self, seconds: float, steps: int) -> None:
        began = time.monotonic()
        self._on_return()
        if steps > 1:
            self._returns += 1
            self.is_due |= self._returns <= _FREE_RETURNS or time.monotonic() - began < seconds * _SHARE


class _Sentinel:
    """A frame's trace function that does nothing, and is false, so that it passes for none."""

    def __init__(self, returns: Returns) -> None:
        self.returns = returns
        self._clock = time.monotonic  # The module may be gone by the time that Python frees this.
        self._began, self._step = self._clock(), returns.count_steps()

    def __call__(self, *_: object) -> None:
        pass

    def __bool__(self) -> bool:
        return False

    def __del__(self) -> None:
        self.returns.returned(self._clock() - self._began, self.returns.count_steps() - self._step)
