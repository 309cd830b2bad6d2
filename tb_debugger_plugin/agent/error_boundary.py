"""Keeping the debugger's own errors away from the training."""

import threading
import traceback
from collections.abc import Callable

from .console import warn

# A kernel's error surfaces at the next read from the device, which is often the debugger's.
_DEVICE_ERROR = "CUDA error: "
_ADVICE = "With CUDA_LAUNCH_BLOCKING=1 the program's traceback names the line that caused it."


class _Thread(threading.local):
    depth = 0


class ErrorBoundary:
    """The context for all of the debugger that runs inside the user's code. An error detaches, with one warning."""

    def __init__(self, detach: Callable[[], None]) -> None:
        self.error = ""
        self.summary = "The debugger failed part of the way."
        self._detach, self._thread = detach, _Thread()

    @property
    def is_entered(self) -> bool:
        """Whether this thread is doing the debugger's work, and not the program's."""
        return self._thread.depth > 0

    def __enter__(self) -> None:
        self._thread.depth += 1

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self._thread.depth -= 1
        if error is None or not isinstance(error, Exception):
            return False
        if not self.error:
            self.error = "".join(traceback.format_exception(error))
            if str(error).startswith(_DEVICE_ERROR):
                self.summary = "The device failed part of the way."
                reason = str(error).partition("\n")[0]
                warn(f"the device can no longer be read, so the debugger has detached. {reason}. {_ADVICE}")
            else:
                warn(f"the debugger failed and has detached; training goes on unchecked.\n{self.error}")
            self._detach()
        return True
