"""Running a script or a module in this process, as `python` would."""

import builtins
import importlib.machinery
import os
import runpy
import sys
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass

from ..agent.stacks import is_own
from .attachment import Attachment


class ScriptEnded(SystemExit):
    """The end of a script that has run as many steps as were asked for. Its `except Exception` does not swallow it."""


@dataclass(frozen=True)
class Script:
    """A file, a folder or a module to run, with its arguments."""

    target: str
    is_module: bool
    arguments: list[str]

    def prepare(self) -> None:
        """Set `sys.argv`, the import path and `__main__`, which attaching reads."""
        main = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins)
        if sys.version_info < (3, 14):  # From then on they are computed when asked for, unless a module has them.
            main.__annotations__ = {}
        sys.argv = [self.target, *self.arguments]
        folder = os.getcwd()
        if self._is_file:
            path = os.path.abspath(self.target)
            main.__file__ = path
            if sys.version_info < (3, 15):
                vars(main).update(__cached__=None)
            main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
            folder = os.path.dirname(os.path.realpath(path))
        elif not self.is_module:
            folder = os.path.abspath(self.target)
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = folder
        sys.modules["__main__"] = main

    @property
    def _is_file(self) -> bool:
        return not self.is_module and not os.path.isdir(self.target) and not self.target.endswith((".zip", ".pyz"))

    def run(self, on_end: Callable[[BaseException | None], None] = lambda _: None) -> int:
        """Return the exit status. SystemExit and KeyboardInterrupt pass through, for Python to handle."""
        try:
            if self._is_file:
                main = sys.modules["__main__"]
                path = str(main.__file__)
                with open(path, "rb") as file:
                    code = compile(file.read(), path, "exec", dont_inherit=True)
                exec(Attachment.current.session.lines.loading(code) if Attachment.current else code, vars(main))
            else:
                # What `python -m` itself calls. runpy's public functions swap `__main__` back on return.
                vars(runpy)["_run_module_as_main"](self.target if self.is_module else "__main__", self.is_module)
        except BaseException as error:
            _hide_own_frames(error)
            if isinstance(error, Exception):
                sys.excepthook(type(error), error, error.__traceback__)
            # Threads may be waiting for the rest of a script that we have ended, and must not hold up the answer.
            if isinstance(error, SystemExit) and not (error.code or isinstance(error, ScriptEnded)):
                _wait_for_threads()
            on_end(error)
            if isinstance(error, Exception):
                return 1
            raise
        _wait_for_threads()
        on_end(None)
        return 0


def _wait_for_threads() -> None:
    """Wait as Python does for the threads that are no daemons, which may train on after the script's last line."""
    vars(threading)["_shutdown"]()


def _hide_own_frames(error: BaseException) -> None:
    kept = []
    trace = error.__traceback__
    while trace:
        if not is_own(trace.tb_frame.f_code.co_filename):
            kept.append(trace)
        trace = trace.tb_next
    for each, following in zip(kept, [*kept[1:], None], strict=False):
        each.tb_next = following
    error.__traceback__ = kept[0] if kept else None
