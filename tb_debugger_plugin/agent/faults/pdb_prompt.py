"""`--on-fault pdb`: Python's own debugger, opened as near to the origin as a frame is still alive."""

import inspect
import traceback
from types import TracebackType

from ...schema.catalog import Line, user_line
from ..console import warn
from ..stacks import is_own, line_at
from .diagnosis import Fault


def debug(fault: Fault) -> bool:
    """Return whether the user wants the program to go on."""
    import pdb  # Importing it sets readline up, which no other program should be put through.

    origin = fault.origin
    frames = fault.frames or list(traceback.walk_stack(inspect.currentframe()))[::-1]
    frames = [(frame, number) for frame, number in frames if not is_own(frame.f_code.co_filename)]
    lines = [line_at(frame.f_code.co_filename, number, frame.f_code.co_name) for frame, number in frames]
    guilty = user_line(origin.stack)
    place = _nearest(lines, guilty)
    if guilty and (guilty.file, guilty.function) != (lines[place].file, lines[place].function):
        warn(f"{guilty.function} has returned, so pdb opens in {lines[place].function}.")
    if not origin.ended_in:
        does = "runs on" if origin.is_inference else f"{'skips the update and ' * origin.can_skip}trains on"
        warn(f"`continue` {does}; `quit` stops the program.")
    trace = None
    for frame, number in reversed(frames[: place + 1]):
        trace = TracebackType(trace, frame, frame.f_lasti, number)
    debugger = pdb.Pdb(nosigint=True)
    debugger.reset()
    debugger.interaction(None, trace)
    return not debugger.quitting


def _nearest(lines: list[Line], guilty: Line | None) -> int:
    """Return the place of the guilty function, or else of the user's innermost one."""
    users = [place for place, line in enumerate(lines) if not line.library]
    wanted = guilty and (guilty.file, guilty.function)
    same = [each for each in users if (lines[each].file, lines[each].function) == wanted]
    return (same or users or [len(lines) - 1])[-1]
