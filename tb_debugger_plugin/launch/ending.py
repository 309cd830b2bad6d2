"""How a program ended, for the tab to show."""

import dis
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..adapters.common.patches import Patches
from ..agent.faults.exceptions import tracebacks
from ..agent.faults.response import FaultExit
from ..schema.messages import Goodbye

_UNKNOWN_STATUS = "The program raised SystemExit itself, so its exit status is not known here."


def goodbye_after(error: BaseException | None) -> Goodbye:
    if isinstance(error, FaultExit):
        return Goodbye("failed", "It was stopped at a fault, and exited with status 3.")
    if isinstance(error, SystemExit):
        if error.code in (None, 0):
            return Goodbye("ended")
        how = f"It exited with status {error.code}." if isinstance(error.code, int) else f"SystemExit: {error.code}"
        if isinstance(handled := tracebacks.behind(error), Exception):
            return Goodbye("failed", tracebacks.printed(handled) + how, tracebacks.read(handled).headline)
        return Goodbye("failed", how)
    return Goodbye("failed", tracebacks.printed(error), tracebacks.read(error).headline) if error else Goodbye("ended")


class EndingWatcher:
    """Notes uncaught errors and calls of `sys.exit`, since Python tells an exit handler nothing about the exit."""

    def __init__(self, on_uncaught: Callable[[BaseException], None]) -> None:
        self._patches, self._on_uncaught = Patches(), on_uncaught
        self._patches.wrap(sys, "excepthook", self._excepthook)
        self._patches.wrap(sys, "exit", self._exit)
        self._uncaught: Goodbye | None = None
        self._exit_asked: SystemExit | None = None
        self._main = _main_frame()

    def stop(self) -> None:
        self._patches.undo()

    def goodbye(self) -> Goodbye:
        if self._uncaught:
            return self._uncaught
        if not self._was_cut_short():
            return Goodbye("ended")
        return goodbye_after(self._exit_asked) if self._exit_asked else Goodbye("ended", _UNKNOWN_STATUS)

    def final_exit(self) -> SystemExit | None:
        """Return the call of `sys.exit` that ended the program, if one did."""
        return self._exit_asked if self._was_cut_short() and not self._uncaught else None

    def _was_cut_short(self) -> bool:
        """Return whether the script stopped short. A `SystemExit` counts only then, as a program may catch it."""
        main = self._main
        if main is None or main in _frames():
            return False
        return not dis.opname[main.f_code.co_code[main.f_lasti]].startswith("RETURN")

    def _excepthook(self, original: Callable[..., Any], kind: object, error: BaseException, trace: object) -> None:
        self._uncaught = goodbye_after(error)
        original(kind, error, trace)
        self._on_uncaught(error)

    def _exit(self, original: Callable[..., Any], status: Any = None) -> None:
        try:
            original(status)
        except SystemExit as error:
            self._exit_asked = error
            raise


def _frames() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())]


def _main_frame() -> FrameType | None:
    """Return the top level of the script. A notebook's cell comes and goes, and has no `__file__`."""
    main = vars(sys.modules["__main__"])
    tops = [frame for frame in _frames() if frame.f_globals is main and frame.f_code.co_name == "<module>"]
    return tops[-1] if tops and ("__file__" in main or sys.argv[:1] == ["-c"]) else None
