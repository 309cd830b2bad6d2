"""This prints the debugger's messages on the program's stderr, whatever state that stream is in."""

import io
import os
import select
import sys
from contextlib import suppress

_CHUNK_BYTES = 512  # A pipe that is writable at all takes this much without blocking.
_PATIENCE_SECONDS = 1


def warn(text: str) -> None:
    """This is not `warnings.warn`, because a program that turns warnings into errors must not be stopped by it."""
    stream, line = sys.stderr, f"tb-debugger: {text}\n"
    with suppress(OSError, ValueError):
        if type(stream) is io.TextIOWrapper and os.name == "posix":
            _write_unbuffered(stream.fileno(), line.encode(stream.encoding, "backslashreplace"))
        elif stream is not None:
            print(line, end="", file=stream, flush=True)


def _write_unbuffered(descriptor: int, data: bytes) -> None:
    """Text left in the stream's buffer would fail again at exit, and turn the exit status into 120.

    A pipe that nobody reads would block for ever, so the rest of a message is dropped once it is full.
    """
    while data and select.select([], [descriptor], [], _PATIENCE_SECONDS)[1]:
        data = data[os.write(descriptor, data[:_CHUNK_BYTES]) :]
