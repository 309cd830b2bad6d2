"""This works out how a program ended, for the tab to show."""

import dis
import sys
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from ..adapters.patches import Patches
from ..schema.messages import Goodbye

_UNKNOWN_STATUS = "The program raised SystemExit itself, so its exit status is not known here."


def goodbye_after(error: BaseException | None) -> Goodbye:
    if isinstance(error, SystemExit):
        if error.code in (None, 0):
            return Goodbye("ended")
        is_status = isinstance(error.code, int)
        return Goodbye("failed", f"It exited with status {error.code}." if is_status else f"SystemExit: {error.code}")
    return Goodbye("failed", "".join(traceback.format_exception(error))) if error else Goodbye("ended")


class EndingWatcher:
    """Python tells an exit handler nothing about the exit, so this notes uncaught errors and calls of `sys.exit`."""

    def __init__(self) -> None:
        self._patches = Patches()
        self._patches.wrap(sys, "excepthook", self._excepthook)
        self._patches.wrap(sys, "exit", self._exit)
        self._uncaught: Goodbye | None = None
        self._exit_asked: Goodbye | None = None
        self._main = _main_frame()

    def stop(self) -> None:
        self._patches.undo()

    def goodbye(self) -> Goodbye:
        """A program may catch a `SystemExit` and carry on, so one counts only if the script did not reach its end."""
        if self._uncaught:
            return self._uncaught
        main = self._main
        if main is None or _is_running(main) or dis.opname[main.f_code.co_code[main.f_lasti]].startswith("RETURN"):
            return Goodbye("ended")
        return self._exit_asked or Goodbye("ended", _UNKNOWN_STATUS)

    def _excepthook(
        self, original: Callable[..., Any], kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._uncaught = goodbye_after(error)
        original(kind, error, trace)

    def _exit(self, original: Callable[..., Any], status: Any = None) -> None:
        self._exit_asked = goodbye_after(SystemExit(status))
        original(status)


def _frames() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())]


def _is_running(frame: FrameType) -> bool:
    return frame in _frames()


def _main_frame() -> FrameType | None:
    """This is the top level of the script. A notebook's cell comes and goes, and has no `__file__`."""
    main = vars(sys.modules["__main__"])
    tops = [frame for frame in _frames() if frame.f_globals is main and frame.f_code.co_name == "<module>"]
    return tops[-1] if tops and ("__file__" in main or sys.argv[:1] == ["-c"]) else None
