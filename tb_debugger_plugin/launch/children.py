"""Noticing training in the processes that the program starts, which are not checked."""

import contextlib
import multiprocessing.process
import multiprocessing.spawn
import os
import re
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

from ..adapters.common.imports import ImportWatcher
from ..adapters.common.patches import Patches

# Wherever a gradient is computed, one of these is called.
_DIFFERENTIATORS = {
    "torch": ("autograd.backward", "autograd.grad"),
    "tensorflow": ("GradientTape.gradient",),
    "jax": ("grad", "value_and_grad", "vjp"),
}
_RUNS_PYTHON = re.compile(r"(^|[\s/\\;&])(python[\d.]*|torchrun|deepspeed|accelerate)(\.exe)?\"?\s(?!\s*-m\s+pip\b)")
_TRAINED = "A process that the program started has computed gradients, and only the program's own is checked."
_RAN_PYTHON = "The program has run another in Python, which is not checked. If that trains, use tb-debugger on it."


class Children:
    """Gives a child of `multiprocessing` or a fork one hook, which leaves an empty file at the first gradient.

    Nothing is known of a program that is run by its command line, so that is a gap if it is one in Python.
    """

    def __init__(self, report_gap: Callable[[str, str], None], is_users: Callable[[str], bool]) -> None:
        self._report_gap, self._is_users = report_gap, is_users
        self._sign = ""

    def install(self, patches: Patches) -> None:
        patches.wrap(multiprocessing.process.BaseProcess, "start", self._start)
        patches.wrap(subprocess.Popen, "__init__", self._open)
        patches.wrap(os, "system", self._system)
        patches.set(sys.modules[os.name], "system", os.system)  # Pickle looks for it there, as in `pool.map`.

    def prepare(self) -> None:
        """Choose the file, ahead of a child's start."""
        with contextlib.suppress(OSError):
            self._sign = self._sign or os.path.join(tempfile.gettempdir(), f"tb-debugger-{secrets.token_hex(8)}")

    def became_child(self) -> None:
        _leave_sign_at_gradient(self._sign)

    def look(self) -> None:
        with contextlib.suppress(OSError):
            os.remove(self._sign)
            self._report_gap("child", _TRAINED)

    def _start(self, original: Callable[[Any], None], process: Any) -> None:
        self.prepare()
        # Another Python may lack this package.
        if os.fsdecode(multiprocessing.spawn.get_executable()) == sys.executable:
            process.tb_debugger = _OnArrival(self._sign)
        original(process)

    def _open(self, original: Callable[..., None], process: Any, *args: Any, **kwargs: Any) -> None:
        original(process, *args, **kwargs)
        self._note_command(process.args)

    def _system(self, original: Callable[[Any], int], command: Any) -> int:
        self._note_command(command)
        return original(command)

    def _note_command(self, command: Any) -> None:
        """Libraries start helpers of their own, so only a command in the user's code counts."""
        frame: Any = sys._getframe()
        while frame and frame.f_globals.get("__name__") in (__name__, Patches.__module__, subprocess.__name__):
            frame = frame.f_back
        words = " ".join(map(str, command)) if isinstance(command, list | tuple) else str(command)
        is_checked = re.search(r"tb[-_]debugger(_plugin)?\s", words)
        if frame and self._is_users(frame.f_code.co_filename) and _RUNS_PYTHON.search(words) and not is_checked:
            self._report_gap("command", _RAN_PYTHON)


class _OnArrival:
    """An attribute of a process, which sets the hook as a spawned child unpickles it."""

    def __init__(self, sign: str) -> None:
        self._sign = sign

    def __reduce__(self) -> tuple[Callable[[str], None], tuple[str]]:
        return _leave_sign_at_gradient, (self._sign,)


def _leave_sign_at_gradient(sign: str) -> None:
    patches = Patches()

    def differentiate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        patches.undo()
        with contextlib.suppress(OSError):
            Path(sign).touch(0o600, exist_ok=False)
        return original(*args, **kwargs)

    def hook(package: str) -> None:
        for path in _DIFFERENTIATORS[package] if patches.active else ():
            *owners, name = path.split(".")
            with contextlib.suppress(AttributeError):
                patches.wrap(reduce(getattr, owners, sys.modules[package]), name, differentiate)

    ImportWatcher({package: partial(hook, package) for package in _DIFFERENTIATORS}).start()
