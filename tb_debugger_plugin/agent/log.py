"""The debugger's own log, which `TB_DEBUGGER_LOG` turns on: a file to append to, or `-` for stderr.

It stays apart from `logging`, which programs configure and disable as they please. Of a tensor it has only the type.
"""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

from ..saved import private_files
from .console import for_terminal, warn

_TARGET = os.environ.get("TB_DEBUGGER_LOG", "")
_PATH = os.path.abspath(os.path.expanduser(_TARGET))  # The program may change its directory.
is_on = bool(_TARGET)


def note(topic: str, text: object) -> None:
    """Write one line. On a path that every step takes, test `is_on` first."""
    global is_on
    if not is_on:
        return
    line = f"{datetime.now():%H:%M:%S.%f} {os.getpid()} {threading.current_thread().name} {topic}: {text}"
    if _TARGET == "-":
        warn(line)
        return
    try:
        with open(_PATH, "a", encoding="utf-8", opener=private_files.opener) as file:
            file.write(for_terminal(line).replace("\n", "\\n") + "\n")
    except OSError as error:
        is_on = False
        warn(f"cannot write TB_DEBUGGER_LOG={_TARGET}: {error.strerror or error}. Nothing more is logged.")


def note_calls(topic: str, target: object, protocol: type) -> None:
    """Log each call of the protocol's methods on the target. With the log off, the target is left as it is."""
    for name, member in vars(protocol).items() if is_on else ():
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(target, name, _noting(topic, name, getattr(target, name)))


def _noting(topic: str, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def noted(*args: Any, **kwargs: Any) -> Any:
        note(topic, f"{name}({', '.join(map(_shown, [*args, *kwargs.values()]))})")
        return method(*args, **kwargs)

    return noted


def _shown(item: Any) -> str:
    """Spell out names, numbers and records of those. Anything else may be a tensor, and gives only its type."""
    kind: Any = type(item)
    if item is None or kind in (str, int, bool, float):
        return repr(item)
    with suppress(AttributeError):
        fields = kind._fields if issubclass(kind, tuple) else kind.__struct_fields__
        return f"{kind.__name__}({', '.join(f'{name}={_shown(getattr(item, name))}' for name in fields)})"
    return f"<{len(item)} in a {kind.__name__}>" if kind in (list, tuple, dict) else f"<{kind.__name__}>"
