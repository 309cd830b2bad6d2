"""The variables that go with each line of a stop's stack."""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple, TypeAlias

from ...schema.catalog import Line, is_traced
from ...tensors.limits import MIB
from ..stacks import is_own, line_at
from ..values import Value

_KEPT_BYTES = 128 * MIB
_MOST_TIMES = 8
_TRACED = "This function was traced into a graph, so its variables are only symbols, which have no values."
_RETURNED = "This function has returned, and its variables are gone."
_REPLAYED = "These are from running the step again, as they were at the origin."


class Frame(NamedTuple):
    """One frame's variables. Reading a live frame's copies them, so `variables` is called only when they are wanted."""

    variables: Callable[[], Mapping[str, object]] = dict
    globals: Mapping[str, object] = {}
    note: str = ""


# These frames are no longer running, but their variables have been kept. The outermost comes first.
Kept: TypeAlias = Sequence[tuple[Line, Frame]]


def live_frame(frame: FrameType, note: str = "") -> Frame:
    return Frame(lambda: frame.f_locals, frame.f_globals, note)


def results_frame(results: Mapping[str, object]) -> Frame:
    return Frame(lambda: results, note=f"{_TRACED} These are the results of the line's ops.")


class Unkept(NamedTuple):
    """A kept frame's stand-in for a tensor that there was no room to copy."""

    description: str


class FrameKeeper:
    """Keeps, in a replay, the variables of the functions that are running an op which may be the origin."""

    def __init__(self, peek: Callable[[object], Value | str | None], keep: Callable[[Value], Value | None]) -> None:
        self._peek, self._keep, self._room, self._times = peek, keep, _KEPT_BYTES, 0

    def keep(self, below: FrameType) -> Kept:
        """Keep the running frames. A tensor is copied, as the replay may change it, unless it is inside an object."""
        self._times += 1
        kept: list[tuple[Line, Frame]] = []
        copies: dict[int, object] = {}
        for frame, number in traceback.walk_stack(sys._getframe()):
            if frame is below or self._times > _MOST_TIMES:
                break
            if not is_own((code := frame.f_code).co_filename):
                for item in (variables := dict(frame.f_locals)).values():
                    copies[id(item)] = copies[id(item)] if id(item) in copies else self._copy(item)
                held = {name: copies[id(item)] for name, item in variables.items()}
                line = line_at(code.co_filename, number, code.co_name)
                kept.append((line, Frame(held.copy, frame.f_globals, _REPLAYED)))
        return kept[::-1]

    def _copy(self, item: object) -> object:
        if not isinstance(value := self._peek(item), Value):
            return item
        if value.nbytes > self._room or (kept := self._keep(value)) is None:
            return Unkept(f"{value.dtype} {list(value.shape)}, too large to keep")
        self._room -= value.nbytes
        return kept


def frames_at(stack: Sequence[Line], live: Sequence[tuple[FrameType, Line]], kept: Kept) -> list[Frame]:
    """Return a frame for each line. A fault's stack leads to its origin, so only its outer ones may be running."""
    frames: list[Frame] = []
    for line, (frame, now) in zip(stack, live, strict=False):
        if (line.file, line.function) != (now.file, now.function) or is_traced([line]):
            break
        is_same = line.line == now.line or len(frames) + 1 == len(live) == len(stack)
        note = "" if is_same else f"This function has gone on to line {now.line}, and these are its variables now."
        frames.append(live_frame(frame, note))
    frames += [Frame(note=_TRACED if is_traced(stack[:at]) else _RETURNED) for at in range(len(frames), len(stack))]
    waiting = list(kept)
    for place in reversed(range(len(stack))):
        if waiting and waiting[-1][0] == stack[place]:
            frames[place] = waiting.pop()[1]
    return frames
