"""Keeping the debugger's own errors away from the training."""

import sys
import traceback
from collections.abc import Callable
from types import TracebackType


def warn(text: str) -> None:
    """Not `warnings.warn`: a program that turns warnings into errors must not be stopped by one of these."""
    print(f"tb-debugger: {text}", file=sys.stderr, flush=True)


class Shield:
    """Around every piece of the debugger that runs inside the user's code. An error detaches, with one warning."""

    def __init__(self, detach: Callable[[], None]) -> None:
        self.error = ""
        self.detach = detach

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self.error:
            self.error = "".join(traceback.format_exception(error))
            warn(f"the debugger failed and has detached; training goes on unchecked.\n{self.error}")
            self.detach()
        return True
