"""Each source file as it was when the program loaded it, since people edit a script while it runs."""

import linecache
import os
import sys
from types import ModuleType

from ..schema.catalog import is_library
from .notebooks import cell_name

_LINES: dict[str, list[str]] = {}


def remember(path: str) -> None:
    """Keep a file that the program is loading, perhaps for the second time."""
    linecache.checkcache(path)
    if lines := _read(path):
        _LINES[path] = lines


def _read(path: str) -> list[str]:
    """Read a file, or a notebook's cell."""
    return [line.rstrip("\n") for line in linecache.getlines(path)]


def name_of(path: str) -> str:
    """Return the name that stacks have for the file. Code that a front end runs silently has no number of its own."""
    if (cell := cell_name(path)) and _LINES.setdefault(cell, lines := _read(path)) == lines:
        return cell
    return os.path.abspath(path) if os.path.exists(path) else path


def lines_of(path: str) -> list[str]:
    """Return a file's lines, reading it now if it was not seen being loaded. One that cannot be read has none."""
    if path not in _LINES:
        remember(path)
    return _LINES.get(path, [])


def text_at(path: str, number: int) -> str:
    return "".join(lines_of(path)[number - 1 : number]).strip()


def loaded_files() -> list[str]:
    """Return the files that the program has imported or run, with the user's own first."""
    # A lazy module would load itself on being looked at, so only its table of names is.
    modules = (each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType))
    tables = (object.__getattribute__(each, "__dict__") for each in modules)
    paths = (path for table in tables if type(path := table.get("__file__")) is str and path.endswith(".py"))
    files = {*_LINES, *map(os.path.abspath, paths)}
    return sorted(files, key=lambda path: (is_library(path), path.count(os.sep), path))
