"""Telling the user's own load of a checkpoint from a library's, which knows what it may leave out."""

from ...agent.stacks import current_stack
from ...schema.catalog import Line


def line_of_load(function: str) -> Line | None:
    """Return the line that has called this function, or a library's wrapper of that name, if it is the user's."""
    callers = (line for line in reversed(current_stack()) if not (line.library and line.function == function))
    return line if (line := next(callers, None)) and not line.library else None
