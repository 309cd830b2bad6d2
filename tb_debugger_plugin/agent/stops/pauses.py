"""Where a paused program waits, and answers for its stop's values until it is released."""

import enum
import itertools
import os
import queue
import signal
from collections.abc import Callable
from typing import TypeAlias

from msgspec import structs

from ...schema import messages
from ...schema.catalog import user_line
from ...schema.control import Stop
from ..console import warn
from ..uplink.publisher import Publisher
from .signals import Signals
from .stop_values import StopValues

_POLL_SECONDS = 0.1

_Save: TypeAlias = Callable[[messages.Save], str]
_Inbox: TypeAlias = "queue.SimpleQueue[messages.Resume | messages.Request | None]"


class Release(enum.Enum):
    """How a stop ended. The values of the last three are the reasons to print."""

    RESUMED = enum.auto()
    LET_THROUGH = enum.auto()
    INTERRUPTED = enum.auto()
    UNATTENDED = "No TensorBoard is connected"
    DETACHED = "The debugger was told to detach"
    TERMINATING = "The program was sent SIGTERM"


class Pauses:
    """Holds one thread at a time. A message for any other stop than the current one is refused or dropped."""

    def __init__(self, publisher: Publisher) -> None:
        self.signals = Signals()
        self._is_terminating = False  # After SIGTERM nothing pauses, so that the program can save its work.
        self._is_announced = False  # The next pause is the first of `wait=True`, which attaching has announced.
        self._publisher = publisher
        self._ids = itertools.count(1)
        self._current: tuple[int, _Inbox] | None = None

    def set_announced(self, is_announced: bool) -> None:
        self._is_announced = is_announced

    def allow_again(self) -> None:
        """Pause again after a SIGTERM, since the user has asked for it."""
        self._is_terminating = False

    def deliver(self, message: messages.Resume | messages.Request) -> None:
        """Hand a message from the connection's thread to the paused one."""
        current = self._current
        if current and current[0] == message.stop:
            current[1].put(message)
        elif not isinstance(message, messages.Resume):
            self._publisher.send(messages.Reply(message.id, error="that stop is over"))

    def release(self) -> None:
        """End any stop, from any thread, because nobody is there to do it."""
        if current := self._current:
            current[1].put(None)

    def pause(self, stop: Stop, values: StopValues, while_waiting: Callable[[], object], save: _Save) -> Release:
        inbox: _Inbox = queue.SimpleQueue()
        stop = structs.replace(stop, id=next(self._ids), editable=values.editable, refusals=values.refusals)
        stop = structs.replace(stop, has_gradient=values.has_gradient)
        self._current = stop.id, inbox
        try:
            with self.signals.listening():
                if refusal := self._signalled() or (None if self._publisher.is_connected else Release.UNATTENDED):
                    return refusal
                return self._wait(stop, values, inbox, while_waiting, save)
        finally:
            self._current = None
            while not inbox.empty():
                if message := inbox.get():
                    self.deliver(message)

    def _wait(
        self, stop: Stop, values: StopValues, inbox: _Inbox, while_waiting: Callable[[], object], save: _Save
    ) -> Release:
        publisher, message = self._publisher, None
        try:
            publisher.send_sources(stop.stack)
            values.send()
            self._announce(stop)
            publisher.send(messages.Stopped(stop, values.handles))
            while not (release := self._signalled()):
                while_waiting()
                try:
                    message = inbox.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    continue
                if message is None:
                    return Release.UNATTENDED
                if isinstance(message, messages.Resume):
                    return Release.LET_THROUGH if message.let_through else Release.RESUMED
                publisher.send(_reply(message, values, save))
            return release
        finally:
            if not isinstance(message, messages.Resume):  # A signal's handler may also have raised.
                publisher.send(messages.Left(stop.id, self._signalled() is Release.TERMINATING))

    def _signalled(self) -> Release | None:
        heard = self.signals.heard()
        self._is_terminating |= signal.SIGTERM in heard
        return Release.TERMINATING if self._is_terminating else Release.INTERRUPTED if heard else None

    def _announce(self, stop: Stop) -> None:
        is_announced, self._is_announced = self._is_announced and stop.reason == "step_start", False
        if not is_announced:
            line = user_line(stop.stack)
            place = f" ({os.path.basename(line.file)}:{line.line})" if line else ""
            warn(f"paused at {stop.moment.label()}{place}: {stop.text}. Go on from the Debugger tab.")


def _reply(request: messages.Request, values: StopValues, save: _Save) -> messages.Reply:
    try:
        if isinstance(request, messages.Save):
            return messages.Reply(request.id, save(request))
        return values.serve(request)
    except Exception as error:  # Whatever a request raises is the asker's to see, not the program's.
        return messages.Reply(request.id, None, str(error) or repr(error), isinstance(error, IndexError))
