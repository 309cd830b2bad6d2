"""The call stack, without the debugger's own frames."""

import inspect
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeAlias

from ..schema.catalog import Line, is_library, user_line
from . import sources

_OWN = str(Path(__file__).resolve().parents[1]) + os.sep
_DEPTH = 200
_UNSHARED = 3  # The references of the frame, of our variable and of the call that counts them.
_FILES: set[str] = set()

# Each frame's code and instruction, innermost first. It is quick to take, and becomes lines only if it is needed.
RawStack: TypeAlias = list[tuple[CodeType, int]]


@lru_cache(maxsize=8192)
def is_users(path: str) -> bool:
    """Return whether a file is the user's, as that of a program which is itself an installed package is too."""
    if path.startswith(_OWN) or path == "<string>":
        return False
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    package = sys.modules.get(spec.name.partition(".")[0]) if spec else None
    return not is_library(path) or any(path.startswith(f"{root}{os.sep}") for root in getattr(package, "__path__", ()))


def is_users_module(module: object) -> bool:
    return is_users(vars(module).get("__file__") or "<string>")


def is_users_class(kind: type) -> bool:
    """Return whether it is. A script that `runpy` runs has no module of its own, and is known by its functions."""
    if kind.__module__ == "__main__" or ((home := sys.modules.get(kind.__module__)) and is_users_module(home)):
        return True
    return any(type(each) is FunctionType and is_users(each.__code__.co_filename) for each in vars(kind).values())


@lru_cache(maxsize=65536)
def line_at(path: str, number: int, function: str) -> Line:
    line = Line(sources.name_of(path), number, function, not is_users(path))
    _FILES.add(line.file)
    if not line.library:
        sources.lines_of(line.file)  # The last chance to read the file before it is edited.
    return line


def forget_lines() -> None:
    line_at.cache_clear()
    line_of.cache_clear()


def was_in_a_stack(path: str) -> bool:
    return path in _FILES


def is_own(path: str) -> bool:
    return path.startswith(_OWN)


def current_stack() -> tuple[Line, ...]:
    """Return this thread's stack, outermost first, from the user's first frame on."""
    return tuple(line for _, line in placed(_frames_to(sys._getframe(1))))


def raw_stack(below: FrameType | None = None, skip: int = 0) -> RawStack:
    """Return the caller's callers but the first `skip`, as far as the frame `below` if that is among them."""
    frame: FrameType | None = sys._getframe(2 + skip)
    stack = []
    while frame is not None and frame is not below:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack


def resolved(stack: RawStack) -> tuple[Line, ...]:
    """Return the lines as `current_stack` would have."""
    lines = [line_of(code.co_filename, code, offset) for code, offset in stack if not is_own(code.co_filename)]
    return from_first_user_frame(lines[:_DEPTH][::-1])


@lru_cache(maxsize=8192)
def line_of(path: str, code: CodeType, offset: int) -> Line:
    """Return an instruction's line. The path is given because code objects from different files can be equal."""
    number = next((line for start, end, line in code.co_lines() if start <= offset < end and line), code.co_firstlineno)
    return line_at(path, number, code.co_name)


def frames_from(thread: int) -> list[tuple[FrameType, Line]]:
    """Return the frames of a thread that waits for this one, continued with this one's."""
    own = placed(_frames_to(sys._getframe(1)))
    if thread == threading.get_ident():
        return own
    waiting = placed(_frames_to(sys._current_frames().get(thread)))
    return waiting + (own if user_line(line for _, line in own) else [])


def _frames_to(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    frames: list[tuple[FrameType, int]] = []
    while frame and len(frames) < _DEPTH:
        if not is_own(frame.f_code.co_filename):
            frames.append((frame, frame.f_lineno))
        frame = frame.f_back
    return frames[::-1]


def placed(frames: Sequence[tuple[FrameType, int]]) -> list[tuple[FrameType, Line]]:
    """Return each frame with its line, from the user's first frame on."""
    lines = [line_at(frame.f_code.co_filename, number, frame.f_code.co_name) for frame, number in frames]
    kept = from_first_user_frame(lines)
    return [(frame, line) for (frame, _), line in zip(frames[len(lines) - len(kept) :], kept, strict=True)]


def user_variables() -> Iterator[tuple[str, Any]]:
    """Return what the user's running code can name, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_users(frame.f_code.co_filename):
            yield from [*_locals_of(frame), *frame.f_globals.items()]
        frame = frame.f_back


def _locals_of(frame: FrameType) -> list[tuple[str, Any]]:
    """Read a frame's variables without keeping them alive.

    Before Python 3.13 a function's frame holds on to the snapshot that this takes, past any `del`. The snapshot is
    left alone if the program holds it too, or if a trace function may write it back.
    """
    snapshot, code = frame.f_locals, frame.f_code
    found = list(snapshot.items())
    is_snapshot = type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_snapshot and not frame.f_trace and sys.getrefcount(snapshot) == _UNSHARED:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def from_first_user_frame(lines: list[Line]) -> tuple[Line, ...]:
    return tuple(lines[next((place for place, line in enumerate(lines) if not line.library), 0) :])


def user_frame(skip: int = 1) -> FrameType | None:
    """Return the innermost frame of the user's. It is cheap enough to call at every op."""
    frame: FrameType | None = sys._getframe(skip)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def user_stack(maker_of: object = None) -> tuple[Line, ...]:
    """Return the innermost line of the user's or, with `maker_of`, the innermost outside that object's `__init__`."""
    frame = user_frame()
    while frame and (not is_users(frame.f_code.co_filename) or _is_initializing(frame, maker_of)):
        frame = frame.f_back
    return (line_at(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name),) if frame else ()


def _is_initializing(frame: FrameType, made: object) -> bool:
    return made is not None and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is made


def can_step_from_here() -> bool:
    """Return whether this thread has a line of the user's to go on from. One that a framework has started has none."""
    return user_frame() is not None
