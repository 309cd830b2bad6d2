"""Room under Python's recursion limit for the debugger's own frames."""

import sys
from collections.abc import Callable
from contextlib import suppress

from .patches import Patches

# Layers that are nested deeper than this are not watched, so that the frames which watching adds have a bound.
DEEPEST_LAYER = 64
_HEADROOM = DEEPEST_LAYER * 8 + 200  # The 200 are for the work at a stop, and in a replay.


def leave_headroom(patches: Patches) -> None:
    """Raise the limit. The program goes on seeing, and setting, the one that it would have without the debugger."""
    get_limit, set_limit = sys.getrecursionlimit, sys.setrecursionlimit

    def set_raised(original: Callable[[int], None], limit: int) -> None:
        original(limit)  # It refuses what it would refuse without the debugger.
        original(min(limit + _HEADROOM, 2**31 - 1))

    def lower() -> None:
        with suppress(RecursionError):  # The program is deep inside the headroom right now, and so keeps it.
            set_limit(get_limit() - _HEADROOM)

    set_raised(set_limit, get_limit())
    patches.on_undo(lower)
    patches.wrap(sys, "getrecursionlimit", lambda original: original() - _HEADROOM)
    patches.wrap(sys, "setrecursionlimit", set_raised)
