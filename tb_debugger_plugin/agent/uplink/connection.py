"""Connecting to TensorBoard, reconnecting and sending, all on threads of their own."""

import itertools
import os
import queue
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from ...protocol import handshake, peers, tokens
from ...protocol import native as wire
from ...schema import messages
from ...tensors.limits import MIB

# A message, or a function that makes one on the sending thread.
Outgoing: TypeAlias = "messages.ToServer | Callable[[], messages.ToServer]"

_RETRY_SECONDS = 0.5
_PROGRESS_SECONDS = 0.25
_BACKLOG_BYTES = 64 * MIB
_FAREWELL_SECONDS = 3
_NOT_TRUSTED = (
    "Nothing was sent to {}: what listens there is not a process of this account on loopback, and did not prove that "
    f"it knows this program's token. Give another address, or set {tokens.VARIABLE} to the same token on both sides."
)


@dataclass(frozen=True)
class Target:
    """A debugger's address, with the token that it wants."""

    address: str
    token: str | None = None

    def __post_init__(self) -> None:
        parts = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})", self.address)
        if parts is None or not 0 < int(parts[2]) < 65536:
            text = f"the debugger's address must be HOST:PORT, such as localhost:6064, not {self.address!r}"
            hint = ". A browser's address has TensorBoard's web port: give its --debugger_port"
            raise ValueError(text + hint if self.address.startswith(("http://", "https://")) else text)

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0]


class Listener(Protocol):
    """What a connection calls, on its own threads. An attempt that fails has a `refusal` if either side said no."""

    def greeting(self) -> messages.Hello: ...
    def received(self, message: messages.ToProgram) -> None: ...
    def lost(self, reason: str) -> None: ...
    def failed(self, target: Target, refusal: str | None) -> None: ...
    def progress(self) -> messages.ToServer | None: ...


class _Outbox:
    """The queued messages of one connection."""

    def __init__(self, first: messages.ToServer, progress: Callable[[], messages.ToServer | None]) -> None:
        self.backlog = 0
        self._items: deque[tuple[Outgoing | None, int]] = deque([(first, 0)])
        self._ready = threading.Condition()
        self._progress = progress

    def put(self, item: "Outgoing | None", size: int = 0) -> None:
        with self._ready:
            self._items.append((item, size))
            self.backlog += size
            self._ready.notify()

    def chunks(self) -> Iterator[bytes]:
        while True:
            with self._ready:
                self._ready.wait_for(lambda: self._items, _PROGRESS_SECONDS)
                waiting = self._items.popleft() if self._items else None
            if progress := self._progress():
                yield from wire.chunks(progress)
            if waiting is None:
                continue
            item, size = waiting
            if item is None:
                return
            yield from wire.chunks(item() if callable(item) else item)
            with self._ready:
                self.backlog -= size


class Connection:
    """One gRPC stream, kept up for as long as it is open. It never blocks the thread that sends."""

    def __init__(self, find_targets: Callable[[], list[Target]], listener: Listener) -> None:
        self.tried = threading.Event()
        self._find_targets, self._listener = find_targets, listener
        self._outbox: _Outbox | None = None
        self._opening: _Outbox | None = None  # This is that of the attempt under way, welcomed or not.
        self._call: Any = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tb-debugger-connection", daemon=True)

    @property
    def is_up(self) -> bool:
        return self._outbox is not None

    def start(self) -> None:
        self._thread.start()

    def send(self, item: Outgoing, size: int = 0) -> None:
        if outbox := self._outbox:
            outbox.put(item, size)

    def offer(self, item: Outgoing, size: int) -> bool:
        """Send what may be dropped when the server does not keep up, and return whether it was taken."""
        if (outbox := self._outbox) and outbox.backlog < _BACKLOG_BYTES:
            outbox.put(item, size + 1000)
            return True
        return False

    def close(self, goodbye: messages.Goodbye) -> None:
        self._closing.set()
        # TensorBoard lists a program on its greeting, so it needs the goodbye even if its welcome is still on the way.
        if outbox := self._outbox or self._opening:
            outbox.put(goodbye)
            outbox.put(None)
        if self._thread.ident is None or threading.current_thread() is self._thread:
            return
        self._thread.join(_FAREWELL_SECONDS if outbox else 0)
        if call := self._call:
            call.cancel()
        self._thread.join(_FAREWELL_SECONDS)

    def _run(self) -> None:
        while not self._closing.is_set():
            for target in self._find_targets():
                self._converse(target)
                self._opening = None
            self.tried.set()
            self._closing.wait(_RETRY_SECONDS)

    def _converse(self, target: Target) -> None:
        is_checkable = peers.is_loopback(target.host) and not target.token
        if is_checkable and peers.listens_for_owner(target.host, target.port) is False:
            self._listener.failed(target, _NOT_TRUSTED.format(target.address))
            return
        grpc, side = _grpc(), handshake.ProgramSide(target.token)
        outbox = self._opening = _Outbox(self._listener.greeting(), self._listener.progress)
        parts: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()  # gRPC sends only what is put here.
        with _attach_method(target) as attach:
            call = self._call = attach(itertools.chain.from_iterable(iter(parts.get, None)), metadata=side.opening)
            deadline = threading.Timer(0 if self._closing.is_set() else handshake.SECONDS, call.cancel)
            deadline.daemon = True
            deadline.start()
            failure, code, is_distrusted = "TensorBoard closed the connection", "OK", False
            try:
                answer = dict(call.initial_metadata() or ())
                if not handshake.is_answer(answer):
                    next(call, None)  # It raises the reason, if the call has failed.
                elif side.is_proved_by(answer) or peers.is_connected_to_owner(target.port):
                    parts.put(itertools.chain(side.first_chunks(answer), outbox.chunks()))
                    parts.put(None)
                    for message in wire.messages(call, wire.TO_PROGRAM):
                        deadline.cancel()
                        self._outbox = outbox
                        self._listener.received(message)
                        self.tried.set()
                else:
                    is_distrusted = True
            except grpc.RpcError:
                code = call.code().name
                failure = {"UNIMPLEMENTED": "it is not a --debugger_port"}.get(code) or call.details()
            except ValueError as error:
                failure = str(error)
            finally:
                deadline.cancel()
                parts.put(None)
                outbox.put(None)
                call.cancel()
                was_up, self._outbox, self._call = self.is_up, None, None
        if was_up:
            self._listener.lost(failure)
        elif is_distrusted:
            self._listener.failed(target, _NOT_TRUSTED.format(target.address))
        elif code != "CANCELLED" and not self._closing.is_set():  # We cancel a call that gets no answer at all.
            refusal = f"TensorBoard at {target.address} refused this program: {failure}"
            self._listener.failed(target, None if code in ("OK", "UNAVAILABLE") else refusal)


def knock(target: Target) -> Literal["answered", "not the owner", "failed"]:
    """Begin a handshake and no more, to learn whether a debugger for this account is there."""
    with _attach_method(target) as attach:
        call = attach(iter(()), metadata=handshake.ProgramSide(None).opening, timeout=handshake.SECONDS)
        if handshake.is_answer(dict(call.initial_metadata() or ())):
            return "answered"
        return "not the owner" if call.code().name == "PERMISSION_DENIED" else "failed"


@contextmanager
def _attach_method(target: Target) -> Iterator[Any]:
    options = [*wire.CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
    options += [("grpc.enable_http_proxy", 0)] if peers.is_loopback(target.host) else []
    with _grpc().insecure_channel(target.address, options) as channel:
        yield channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")


def _grpc() -> Any:
    # Forked data-loader workers never use this link. gRPC's fork handlers would stall and log in them.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    import grpc

    return grpc
