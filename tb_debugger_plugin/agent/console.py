"""The debugger's messages on the program's stderr, whatever state that stream is in."""

import io
import os
import re
import select
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

from ..saved.redaction import redactor

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_CHUNK_BYTES = 512  # A pipe that is writable at all takes this much without blocking.
_PATIENCE_SECONDS = 1
_USUAL_COLUMNS = 80
_PLAIN_MARKS = str.maketrans("✓✗", "+x")
# Make room for a line below the cursor's, write there, and come back. The other erases from the cursor on.
_BELOW, _ERASE = "\x1bD\x1bM\x1b7\x1b[B\r\x1b[K{}\x1b8", "\x1b[J"

Styled: TypeAlias = Sequence[tuple[str, str]]  # A line, as pieces of text with their styles in Rich's words.

_has_status = False


def for_terminal(text: str) -> str:
    """Return the text without secrets, and with control characters spelled out so that they command no terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], redactor().text(text))


def warn(text: str) -> None:
    """Print a message. Unlike `warnings.warn`, it cannot stop a program that turns warnings into errors."""
    show_status("")
    _write(f"tb-debugger: {for_terminal(text)}\n")


def show(lay_out: Callable[[int], Sequence[Styled]]) -> None:
    """Print the lines that are laid out for so many columns, in colour on a terminal. They must be `for_terminal`."""
    columns = _terminal_columns()
    lines = lay_out(columns or _USUAL_COLUMNS)
    if columns and not os.environ.get("NO_COLOR"):
        from rich.style import Style  # Only now is it needed.

        lines = [[(Style.parse(style or "none").render(text), "") for text, style in line] for line in lines]
    text = "".join("".join(piece for piece, _ in line) + "\n" for line in lines)
    show_status("")
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()  # In a shared log, what the program has printed comes first.
    _write(text if "utf" in str(getattr(sys.stderr, "encoding", "")).lower() else text.translate(_PLAIN_MARKS))


def show_status(text: str) -> bool:
    """Show a passing line, or with no text erase it, and return whether one is shown. That takes a terminal.

    The line is below the cursor's, which is left to the program's own progress bar.
    """
    global _has_status
    # What stands in for stderr, as a live display of Rich's does, has its own idea of where the cursor is.
    if (text or _has_status) and type(sys.stderr) is io.TextIOWrapper and (columns := _terminal_columns()):
        _has_status = bool(text)
        _write(_BELOW.format(text[: columns - 1]) if text else _ERASE)
    return _has_status


def _terminal_columns() -> int:
    """Return the width of stderr, or 0 if it is no terminal that takes escape codes."""
    with suppress(OSError, ValueError, AttributeError):
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            return os.get_terminal_size(sys.stderr.fileno()).columns or _USUAL_COLUMNS
    return 0


def _write(line: str) -> None:
    stream = sys.stderr
    with suppress(OSError, ValueError):
        if type(stream) is io.TextIOWrapper and os.name == "posix":
            _write_unbuffered(stream.fileno(), line.encode(stream.encoding, "backslashreplace"))
        elif stream is not None:
            print(line, end="", file=stream, flush=True)


def _write_unbuffered(descriptor: int, data: bytes) -> None:
    """Write past the stream's buffer, where text would fail again at exit and turn the exit status into 120.

    A pipe that nobody reads would block for ever, so the rest of a message is dropped once it is full.
    """
    while data and select.select([], [descriptor], [], _PATIENCE_SECONDS)[1]:
        data = data[os.write(descriptor, data[:_CHUNK_BYTES]) :]
