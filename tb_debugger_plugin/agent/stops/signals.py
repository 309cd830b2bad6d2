"""Letting a paused thread notice Ctrl-C and SIGTERM.

Python runs signal handlers on the main thread, which may be blocked in a graph or a backward pass while another
thread is paused. A handler may also just set a flag. The wakeup descriptor is written to in every case.
"""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Signals:
    """The signals that arrive inside `listening`."""

    def __init__(self) -> None:
        self._reader: socket.socket | None = None
        self._earlier = -1
        self._heard: set[int] = set()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Collect signals inside the block. It does nothing off the main thread, which alone may set the descriptor."""
        if self._reader or threading.current_thread() is not threading.main_thread():
            yield
            return
        reader, writer = socket.socketpair()
        with reader, writer:
            reader.setblocking(False)
            writer.setblocking(False)
            self._earlier, self._reader = signal.set_wakeup_fd(writer.fileno()), reader
            self._heard, is_leaving = set(), False
            try:
                yield
            except KeyboardInterrupt:
                is_leaving = True
                raise
            finally:
                signal.set_wakeup_fd(self._earlier)
                self.heard()
                # Threads that this one was waiting for run on, and must not stay paused while the program exits.
                self._reader, self._heard = None, {signal.SIGINT} if is_leaving else set()

    def heard(self) -> set[int]:
        """Return which of SIGINT and SIGTERM have come since listening began."""
        with suppress(OSError):
            if reader := self._reader:
                numbers = reader.recv(256)
                self._heard |= {signal.SIGINT, signal.SIGTERM} & set(numbers)
                if self._earlier != -1:  # An event loop learns of signals in the same way.
                    os.write(self._earlier, numbers)
        return self._heard
