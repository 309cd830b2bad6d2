"""This keeps the debugger's own errors away from the training."""

import traceback
from collections.abc import Callable
from types import TracebackType

from .console import warn


class ErrorBoundary:
    """It surrounds all of the debugger that runs inside the user's code. An error detaches, with one warning."""

    def __init__(self, detach: Callable[[], None]) -> None:
        self.error = ""
        self._detach = detach

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if error is None or not isinstance(error, Exception):
            return False
        if not self.error:
            self.error = "".join(traceback.format_exception(error))
            warn(f"the debugger failed and has detached; training goes on unchecked.\n{self.error}")
            self._detach()
        return True
