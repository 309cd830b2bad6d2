"""This finds the variables that go with each line of a stop's stack."""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple, TypeAlias

from ...schema.catalog import Line, is_traced
from ..stacks import is_own, line_at

_TRACED = "This function was traced into a graph, so its variables are only symbols, which have no values."
_RETURNED = "This function has returned, and its variables are gone."
_REPLAYED = "These are from running the step again, as they were at the origin."


class Frame(NamedTuple):
    """Reading a live frame's variables copies them into a table, so `variables` is called only when they are wanted."""

    variables: Callable[[], Mapping[str, object]] = dict
    globals: Mapping[str, object] = {}
    note: str = ""


# These frames are no longer running, but their variables have been kept. The outermost comes first.
Kept: TypeAlias = Sequence[tuple[Line, Frame]]


def live_frame(frame: FrameType, note: str = "") -> Frame:
    return Frame(lambda: frame.f_locals, frame.f_globals, note)


def results_frame(results: Mapping[str, object]) -> Frame:
    return Frame(lambda: results, note=f"{_TRACED} These are the results of the line's ops.")


def keep_frames(below: FrameType | None, hold: Callable[[object], object]) -> Kept:
    """Keeps the variables of the running functions that `below` has led to, each as `hold` gives it."""
    kept = []
    frame: FrameType | None = sys._getframe()
    while frame and frame is not below:
        if not is_own((code := frame.f_code).co_filename):
            held = {name: hold(item) for name, item in frame.f_locals.items()}
            line = line_at(code.co_filename, frame.f_lineno, code.co_name)
            kept.append((line, Frame(held.copy, frame.f_globals, _REPLAYED)))
        frame = frame.f_back
    return kept[::-1]


def frames_at(stack: Sequence[Line], live: Sequence[tuple[FrameType, Line]], kept: Kept) -> list[Frame]:
    """The stack of a fault leads to its origin, so only its outer frames may still be running."""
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
