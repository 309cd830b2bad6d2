"""Where a paused program waits, answering for its tensors until it is released."""

import queue
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from msgspec import structs

from ...protocol import native as wire
from ...schema.control import Stop
from ...tensors import evaluation, expressions, slicing
from ...tensors.dtypes import Array
from ...tensors.limits import MIB
from ...tensors.packing import unpack
from ...tensors.queries import Answer, answer
from ..uplink.publisher import TRAVELS_BYTES, Reporter
from ..values import Value

_BYTES_PER_STOP = 8 * MIB  # So that a stop is on screen at once, however large the model.
_POLL_SECONDS = 0.1


@dataclass(eq=False)
class Shown:
    """A tensor that can be looked at during a stop."""

    value: Value
    step: int
    # Takes an edited copy, and gives the value to show from then on.
    write: Callable[[Array], Value] | None = None
    is_state: bool = False
    sent: bool = False


@dataclass
class _Visit:
    shown: dict[str, Shown]
    handles: list[Value] = field(default_factory=list)
    host_copy: tuple[int, Array] | None = None  # Of the handle last asked about, which may be on a GPU.
    allowance: int = _BYTES_PER_STOP


class Gate:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._inbox: queue.SimpleQueue[wire.ToProgram | None] | None = None
        self._signals: socket.socket | None = None
        self._interrupted = False

    def deliver(self, message: wire.ToProgram | None) -> None:
        """None releases the program. Called from the connection's thread."""
        if inbox := self._inbox:
            inbox.put(message)
        elif isinstance(message, wire.Request):
            self._reporter.send(wire.Reply(message.id, error="the program is no longer paused"))

    def pause(self, stop: Stop, shown: dict[str, Shown], while_waiting: Callable[[], object]) -> bool:
        """Returns whether the update is to be skipped. Values earlier in `shown` are the first to travel."""
        reporter, connection = self._reporter, self._reporter.connection
        inbox = self._inbox = queue.SimpleQueue()
        try:
            if connection is None or not connection.is_up or self._interrupted:
                return False
            visit = _Visit(shown)
            reporter.send_sources(stop.stack)
            self._send_values(visit, stay=True)
            reporter.send(wire.Stopped(structs.replace(stop, editable=tuple(n for n in shown if shown[n].write))))
            while not self._is_interrupted():
                while_waiting()
                try:
                    message = inbox.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    continue
                if message is None or isinstance(message, wire.Resume):
                    return bool(message and message.skip_update)
                if isinstance(message, wire.Request):
                    reporter.send(self._reply(message, visit))
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            reporter.send(wire.Left())
            if self._interrupted:  # Not the main thread, which raises its own once its graph has run.
                return False
            raise
        finally:
            self._inbox = None
            while not inbox.empty():
                self.deliver(inbox.get())

    def send_last_values(self, shown: dict[str, Shown]) -> None:
        self._send_values(_Visit(shown), stay=False)

    def _send_values(self, visit: _Visit, stay: bool) -> None:
        self._reporter.flush()
        for name, item in visit.shown.items():
            if not item.sent:
                self._send_value(name, item, visit, stay)

    def _send_value(self, name: str, item: Shown, visit: _Visit, stay: bool = True) -> None:
        item.sent = item.value.nbytes <= min(TRAVELS_BYTES, visit.allowance)
        if item.sent:
            visit.allowance -= item.value.nbytes
            self._reporter.report(name, item.step, item.value, None, unless_same=item.is_state)
        elif stay:
            visit.handles.append(item.value)
            self._reporter.report(name, item.step, item.value, len(visit.handles) - 1)

    def _reply(self, request: wire.Request, visit: _Visit) -> wire.Reply:
        try:
            return wire.Reply(request.id, self._serve(request, visit))
        except Exception as error:  # Whatever a request raises is the asker's to see, not the program's.
            return wire.Reply(request.id, None, str(error) or repr(error), isinstance(error, IndexError))

    def _serve(self, request: wire.Request, visit: _Visit) -> Answer | str | None:
        def array_of(handle: int) -> Array:
            if visit.host_copy is None or visit.host_copy[0] != handle:
                visit.host_copy = handle, visit.handles[handle].numpy()
            return visit.host_copy[1]

        if isinstance(request, wire.Ask):
            return answer(array_of(request.handle), request.slicing, request.query)
        if isinstance(request, wire.Evaluate):
            expression = expressions.parse(request.expression, self._reporter.catalog.resolve)
            arrays = [array_of(each) if isinstance(each, int) else unpack(each) for each in request.operands]
            values = dict(zip(expression.operands, arrays, strict=True))
            return evaluation.show(evaluation.evaluate(expression, lambda *key: values[key], request.step))
        item = visit.shown[request.name]
        if item.write is None:
            raise ValueError(f"{request.name} cannot be set at this stop")
        item.value = item.write(slicing.assigned(item.value.numpy(), request.slicing, unpack(request.value)))
        visit.host_copy, visit.allowance = None, _BYTES_PER_STOP
        self._send_value(request.name, item, visit)
        return None

    @contextmanager
    def hearing_ctrl_c(self) -> Iterator[None]:
        """For a graph that may pause on one of its own threads.

        Python runs signal handlers on the main thread, which is then blocked in the graph. The wakeup
        descriptor is written to at once, so the paused thread can notice and let the graph finish.
        """
        if threading.current_thread() is not threading.main_thread() or self._signals:
            yield
            return
        reader, writer = socket.socketpair()
        with reader, writer:
            reader.setblocking(False)
            writer.setblocking(False)
            earlier = signal.set_wakeup_fd(writer.fileno())
            self._signals = reader
            try:
                yield
            finally:
                self._signals, self._interrupted = None, False
                signal.set_wakeup_fd(earlier)

    def _is_interrupted(self) -> bool:
        with suppress(OSError):
            if self._signals and {signal.SIGINT, signal.SIGTERM} & set(self._signals.recv(64)):
                self._interrupted = True
        return self._interrupted
