"""The lines with a breakpoint in the stack of an op that was traced."""

from collections.abc import Callable

from msgspec import structs

from ...agent.contract import MarkedLines
from ...schema.catalog import Line

Stack = tuple[Line, ...]


def hits_of(marked: MarkedLines) -> Callable[[Stack], list[Stack]]:
    """Make a function that gives a stack as far as each marked statement in it, ending at its first line."""
    statements = {(file, line): first for file, line, first in marked}

    def hits(stack: Stack) -> list[Stack]:
        return [
            (*stack[:place], structs.replace(line, line=statements[line.file, line.line]))
            for place, line in enumerate(stack)
            if (line.file, line.line) in statements
        ]

    return hits
