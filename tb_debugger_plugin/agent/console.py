"""The debugger's messages on the program's stderr, whatever state that stream is in."""

import io
import os
import re
import select
import sys
from contextlib import suppress

from ..saved.redaction import redactor

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_CHUNK_BYTES = 512  # A pipe that is writable at all takes this much without blocking.
_PATIENCE_SECONDS = 1


def for_terminal(text: str) -> str:
    """Return the text without secrets, and with control characters spelled out so that they command no terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], redactor().text(text))


def warn(text: str) -> None:
    """Print a message. Unlike `warnings.warn`, it cannot stop a program that turns warnings into errors."""
    stream, line = sys.stderr, f"tb-debugger: {for_terminal(text)}\n"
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
