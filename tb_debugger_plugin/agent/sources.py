"""This keeps each source file as it was when the program loaded it, since people edit a script while it runs."""

import linecache
import os

_LINES: dict[str, list[str]] = {}


def remember(path: str) -> None:
    """The program is loading this file, perhaps for the second time."""
    linecache.checkcache(path)
    if lines := linecache.getlines(path):  # This also knows a notebook's cells.
        _LINES[path] = [line.rstrip("\n") for line in lines]


def name_of(path: str) -> str:
    """Gives the name that stacks have for the file."""
    return os.path.abspath(path) if os.path.exists(path) else path


def lines_of(path: str) -> list[str]:
    """A file that was not seen being loaded is read now. One that cannot be read has no lines."""
    if path not in _LINES:
        remember(path)
    return _LINES.get(path, [])


def text_at(path: str, number: int) -> str:
    return "".join(lines_of(path)[number - 1 : number]).strip()
