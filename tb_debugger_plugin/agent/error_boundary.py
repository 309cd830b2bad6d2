"""Keeping the debugger's own errors away from the training."""

import os
import textwrap
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager

from . import log
from .console import warn

_ADVICE = "With CUDA_LAUNCH_BLOCKING=1 the program's traceback names the line that caused it."
_LONGEST_REASON = 200


def _is_of_broken_device(error: Exception) -> bool:
    """A kernel's error surfaces at the next read from the device, which is often the debugger's."""
    is_of_device = type(error).__name__ == "AcceleratorError" or str(error).startswith(("CUDA error: ", "HIP error: "))
    return is_of_device and "out of memory" not in str(error)


class _Thread(threading.local):
    depth = 0


class ErrorBoundary:
    """The context for all of the debugger that runs inside the user's code.

    An error detaches, with one warning, unless it comes during an `attempt`.
    """

    def __init__(self, detach: Callable[[], None]) -> None:
        self.error = ""
        self.summary = "The debugger failed part of the way."
        self._detach, self._thread = detach, _Thread()
        self._attempts: list[Attempt] = []  # Those of all threads, since a replay's backward pass may have its own.
        self._told: set[tuple[str, type]] = set()
        self.live_tracing = self.attempt("trace an op")  # After its failure, any origin may lie in an unseen op.

    def attempt(self, task: str) -> "Attempt":
        """Return a context for work that the checking can do without. `task` completes "the debugger failed to"."""
        return Attempt(task, self._attempts, self._told)

    def tracing(self) -> AbstractContextManager[object]:
        """Return the context for tracing an op, which in a replay is a part of the explanation under way."""
        return self if self._attempts else self.live_tracing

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
        if under_way := self._attempts[:]:
            under_way[-1].fail(error)
            for each in under_way:  # What the hook has missed may be wrong in the results of them all.
                each.failure = each.failure or under_way[-1].failure
        elif not self.error:
            self.error = "".join(traceback.format_exception(error))
            if _is_of_broken_device(error):
                self.summary = "The device failed part of the way."
                reason = str(error).partition("\n")[0]
                warn(f"the device can no longer be read, so the debugger has detached. {reason}. {_ADVICE}")
            else:
                warn(f"the debugger failed and has detached; training goes on unchecked.\n{self.error}")
            self._detach()
        return True


class Attempt:
    """Work such as explaining or saving a fault, in which an error costs only that work.

    So does an error in an adapter's hook meanwhile. The block then runs to its end, and its result is not to be used.
    """

    def __init__(self, task: str, under_way: list["Attempt"], told: set[tuple[str, type]]) -> None:
        self.failure = ""  # The first error, in a line. The error itself would keep its frames' tensors alive.
        self._task, self._under_way, self._told = task, under_way, told

    def __enter__(self) -> "Attempt":
        self._under_way.append(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self._under_way.remove(self)
        if isinstance(error, Exception):
            self.fail(error)
        return isinstance(error, Exception)

    def fail(self, error: Exception) -> None:
        if self.failure:
            return
        reason = traceback.format_exception_only(error)[0].partition("\n")[0]
        self.failure = textwrap.shorten(reason, _LONGEST_REASON, placeholder=" ...").removesuffix(".")
        if log.is_on:
            log.note("failure", "".join(traceback.format_exception(error)))
        # A broken device is no failure of the debugger's, and the next check says so.
        if (self._task, type(error)) not in self._told and not _is_of_broken_device(error):
            self._told.add((self._task, type(error)))
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            place = f"{os.path.basename(frame.f_code.co_filename)}:{line}"
            warn(f"the debugger failed to {self._task}, and goes on checking. {self.failure} ({place})")
