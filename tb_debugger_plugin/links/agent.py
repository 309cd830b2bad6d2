"""The link to our own agent: one gRPC stream for each program."""

import itertools
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import suppress
from typing import TypeVar

import grpc

from ..engine import intake
from ..engine.debugger import Debugger
from ..engine.link import Capabilities, Client, Link
from ..engine.program import Program
from ..protocol import handshake, tokens
from ..protocol import native as wire
from ..schema import messages
from ..schema.control import Orders
from ..schema.value_report import Report
from ..schema.variables import Listing
from ..tensors.dtypes import Array
from ..tensors.libraries import OperandInfo
from ..tensors.packing import pack
from ..tensors.queries import Answer, Query
from .listener import Admit

_REPLY_SECONDS = 120
_CAPABILITIES = {
    "native": Capabilities(
        can_pause=True,
        finds_origins=True,
        stops_on_exceptions=True,
        can_save=True,
        samples_health=True,
        runs_experiments=True,
        has_layers=True,
        sends_sources=True,
        breaks_on_lines=True,
        has_variables=True,
        why_not_editable=None,
    ),
    "beholder": Capabilities(has_layers=True, why_not_editable="Beholder only shows values. Attach to set one."),
}
_LOST = "The connection was lost: the program was killed, or the link was cut."

_Result = TypeVar("_Result")


class AgentService:
    """The gRPC service that admits agents of the right version, and gives each a link."""

    def __init__(self, debugger: Debugger, admit: Admit | str, tab_url: Callable[[], str]) -> None:
        # `admit` is a check of the caller, or else the token that an agent must know.
        self._debugger, self._admit, self._tab_url = debugger, admit, tab_url

    def handler(self) -> grpc.GenericRpcHandler:
        attach: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(self._attach)
        return grpc.method_handlers_generic_handler(wire.SERVICE, {wire.METHOD: attach})

    def _attach(self, chunks: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        metadata = dict(context.invocation_metadata())
        if (version := metadata.get(handshake.VERSION_KEY)) != wire.VERSION:
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"it speaks version {wire.VERSION} of the debugger's protocol and this program version "
                f"{version!s:.20}: install the same release of tb_debugger_plugin for both",
            )
        if not isinstance(self._admit, str):
            self._admit(context)
            context.send_initial_metadata(handshake.ANSWER)
        elif not _proves_token(handshake.ServerSide(self._admit, metadata), chunks, context):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"it needs its token: set {tokens.VARIABLE} to it")
        link = _AgentLink(self._debugger, self._tab_url())
        threading.Thread(target=link.listen, args=[chunks], name="tb-debugger-link", daemon=True).start()
        for message in iter(link.outbox.get, None):
            yield from wire.chunks(message)
        if link.refusal:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, link.refusal)


def _proves_token(side: handshake.ServerSide, chunks: Iterator[bytes], context: grpc.ServicerContext) -> bool:
    context.send_initial_metadata(side.answer)
    deadline = threading.Timer(handshake.SECONDS, context.cancel)
    deadline.daemon = True
    deadline.start()
    try:
        return side.is_proved_by(next(chunks, b""))
    except grpc.RpcError:
        return False
    finally:
        deadline.cancel()


class _AgentLink(Link):
    """One connection, and the `Link` of its program."""

    def __init__(self, debugger: Debugger, tab_url: str) -> None:
        self.refusal = ""
        self.client: Client = "native"
        self.capabilities = Capabilities()
        self._debugger, self._tab_url = debugger, tab_url
        self.outbox: queue.SimpleQueue[messages.ToProgram | None] = queue.SimpleQueue()
        self._replies: dict[int, futures.Future[messages.Reply]] = {}
        self._ids = itertools.count(1)
        self._closed = False

    def send(self, orders: Orders) -> None:
        self.outbox.put(messages.NewOrders(orders))

    def request_source(self, path: str) -> None:
        self.outbox.put(messages.SendSource(path))

    def resume(self, stop: int, orders: Orders, let_through: bool) -> None:
        self.outbox.put(messages.Resume(stop, orders, let_through))

    def find_files(self, text: str) -> list[str]:
        return _expected(self._request(messages.FindFiles(next(self._ids), text)).result, list)

    def ask(self, stop: int, handle: int, slicing: str, query: Query, earlier: int | None = None) -> Answer:
        reply = self._request(messages.Ask(next(self._ids), stop, handle, slicing, query, earlier))
        return _expected(reply.result, Answer)

    def evaluate(
        self, stop: int, python: str, operands: list[int | Array], infos: list[OperandInfo], keeps: bool
    ) -> Report | str:
        packed = [operand if isinstance(operand, int) else pack(operand) for operand in operands]
        reply = self._request(messages.Evaluate(next(self._ids), stop, python, packed, infos, keeps))
        return _expected(reply.report, Report) if keeps else str(reply.result)

    def list_variables(self, stop: int, frame: int, path: str, start: int) -> Listing:
        reply = self._request(messages.ListVariables(next(self._ids), stop, frame, path, start))
        return _expected(reply.listing, Listing)

    def read_variable(self, stop: int, frame: int, path: str) -> Report | None:
        return self._request(messages.ReadVariable(next(self._ids), stop, frame, path)).report

    def assign(self, stop: int, name: str, slicing: str, value: Array) -> None:
        self._request(messages.Assign(next(self._ids), stop, name, slicing, pack(value)))

    def save(self, stop: int, folder: str) -> str:
        request = messages.Save(next(self._ids), stop, folder, socket.gethostname())
        return str(self._request(request, waits=True).result)

    def _request(self, request: messages.Request | messages.FindFiles, waits: bool = False) -> messages.Reply:
        """Send a request and return its reply. If it `waits`, it does so for as long as the connection lasts."""
        seconds = None if waits else _REPLY_SECONDS
        future = self._replies[request.id] = futures.Future()
        self.outbox.put(request)
        try:
            reply = future.result(0 if self._closed else seconds)
        except (futures.TimeoutError, futures.CancelledError):
            raise ValueError("the program did not answer") from None
        finally:
            del self._replies[request.id]
        if reply.error is not None:
            raise (IndexError if reply.is_index_error else ValueError)(reply.error)
        return reply

    def listen(self, chunks: Iterator[bytes]) -> None:
        """Hand the engine each message that arrives. Every way of losing the connection ends here."""
        program = None
        ending = messages.Goodbye("lost", _LOST)
        try:
            for message in wire.messages(chunks, wire.TO_SERVER):
                if program is None:
                    program = self._greet(message)
                elif program.link is not self:
                    break
                elif isinstance(message, messages.Goodbye):
                    ending = message
                    break
                elif isinstance(message, messages.Reply):
                    with suppress(KeyError, futures.InvalidStateError):
                        self._replies[message.id].set_result(message)
                elif not isinstance(message, messages.Hello):
                    intake.receive(self._debugger, program, message)
        except ValueError as error:
            self.refusal = str(error)
            ending = messages.Goodbye("lost", f"The connection was closed: {error}")
        except grpc.RpcError:
            pass
        finally:
            with self._debugger.lock:
                if program and program.link is self:
                    intake.receive(self._debugger, program, ending)
            self._closed = True
            for future in list(self._replies.values()):
                future.cancel()
            self.outbox.put(None)

    def _greet(self, hello: messages.ToServer) -> Program:
        if not isinstance(hello, messages.Hello):
            raise ValueError("malformed stream: it does not start with a greeting")
        self.client, self.capabilities = hello.client, _CAPABILITIES[hello.client]
        with self._debugger.lock:
            program = intake.greet(self._debugger, self, hello)
            self.outbox.put(messages.Welcome(program.current_orders(), self._tab_url))
            for path in {point.file for point in program.breakpoints if point.file}:
                self.request_source(path)
        return program


def _expected(result: object, kind: type[_Result]) -> _Result:
    if not isinstance(result, kind):
        raise ValueError("the program gave a malformed answer")
    return result
