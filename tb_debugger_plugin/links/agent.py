"""The door for our own client."""

import hmac
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import suppress

import grpc
from msgspec import structs

from ..engine.debugger import Debugger
from ..engine.program import Program, Status
from ..engine.store import Sample
from ..protocol import native as wire
from ..protocol import tokens
from ..schema.control import Orders, Plan, Stop
from ..tensors.dtypes import Array
from ..tensors.packing import pack, unpack
from ..tensors.queries import Answer, Query

_REPLY_SECONDS = 120
_NOTICES = 100
_LOST = "The connection was lost: the program was killed, or the link was cut."


class NativeService:
    def __init__(self, debugger: Debugger, token: str | None, tab_url: Callable[[], str]) -> None:
        self._debugger, self._token, self._tab_url = debugger, token, tab_url

    def handler(self) -> grpc.GenericRpcHandler:
        attach: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(self._attach)
        return grpc.method_handlers_generic_handler(wire.SERVICE, {wire.METHOD: attach})

    def _attach(self, chunks: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        metadata = dict(context.invocation_metadata())
        if self._token and not hmac.compare_digest(str(metadata.get(wire.TOKEN_KEY, "")), self._token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"it needs its token: set {tokens.VARIABLE} to it")
        if (version := metadata.get(wire.VERSION_KEY)) != wire.VERSION:
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"it speaks version {wire.VERSION} of the debugger's protocol and this program version "
                f"{version!s:.20}: install the same release of tb_debugger_plugin for both",
            )
        link = _Link(self._debugger, self._tab_url())
        threading.Thread(target=link.listen, args=[chunks], name="tb-debugger-link", daemon=True).start()
        yield from link.outgoing()
        if link.refusal:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, link.refusal)


class _Link:
    """One connection. It is the `Door` of its program."""

    def __init__(self, debugger: Debugger, tab_url: str) -> None:
        self.refusal = ""
        self._debugger, self._tab_url = debugger, tab_url
        self._outbox: queue.SimpleQueue[wire.ToProgram | None] = queue.SimpleQueue()
        self._replies: dict[int, futures.Future[wire.Reply]] = {}
        self._ids = itertools.count(1)
        self._closed = False

    def outgoing(self) -> Iterator[bytes]:
        for message in iter(self._outbox.get, None):
            yield from wire.chunks(message)

    def send(self, orders: Orders) -> None:
        self._outbox.put(wire.NewOrders(orders))

    def resume(self, stop: Stop, orders: Orders, skip_update: bool) -> None:
        self._outbox.put(wire.Resume(orders, skip_update))

    def ask(self, handle: int, slicing: str, query: Query) -> Answer:
        answer = self._request(wire.Ask(next(self._ids), handle, slicing, query))
        if not isinstance(answer, Answer):
            raise ValueError("the program gave a malformed answer")
        return answer

    def evaluate(self, expression: str, step: int, operands: list[int | Array]) -> str:
        packed = [operand if isinstance(operand, int) else pack(operand) for operand in operands]
        return str(self._request(wire.Evaluate(next(self._ids), expression, step, packed)))

    def assign(self, name: str, slicing: str, value: Array) -> None:
        self._request(wire.Assign(next(self._ids), name, slicing, pack(value)))

    def _request(self, request: wire.Request) -> Answer | str | None:
        future = self._replies[request.id] = futures.Future()
        self._outbox.put(request)
        try:
            reply = future.result(0 if self._closed else _REPLY_SECONDS)
        except (futures.TimeoutError, futures.CancelledError):
            raise ValueError("the program did not answer") from None
        finally:
            del self._replies[request.id]
        if reply.error is not None:
            raise (IndexError if reply.is_index_error else ValueError)(reply.error)
        return reply.result

    def listen(self, chunks: Iterator[bytes]) -> None:
        """Every way of losing the connection ends here."""
        program = None
        ending: tuple[Status, str] = "lost", _LOST
        try:
            for message in wire.messages(chunks, wire.TO_SERVER):
                if program is None:
                    program = self._greet(message)
                elif program.door is not self:
                    break
                elif isinstance(message, wire.Goodbye):
                    ending = message.status, message.detail
                    break
                else:
                    self._receive(program, message)
        except ValueError as error:
            self.refusal = str(error)
            ending = "lost", f"The connection was closed: {error}"
        except grpc.RpcError:
            pass
        finally:
            with self._debugger.changing():
                if program and program.door is self:
                    self._debugger.disconnect(program, *ending)
            self._closed = True
            for future in list(self._replies.values()):
                future.cancel()
            self._outbox.put(None)

    def _greet(self, hello: wire.ToServer) -> Program:
        if not isinstance(hello, wire.Hello):
            raise ValueError("malformed stream: it does not start with a greeting")
        debugger = self._debugger
        with debugger.changing():
            program = next((each for each in debugger.programs.values() if each.identity == hello.identity), None)
            if program is None:
                program = debugger.connect(hello.name, hello.client, self)
            else:
                debugger.disconnect(program, "running")
            program.door, program.identity, program.guard = self, hello.identity, hello.guard
            program.plan = Plan("step" if hello.wait else "continue")
            program.run_key = ("", "", program.name)
            program.run_counts[program.run_key] += 0
            program.orders = program.current_orders()
            self._outbox.put(wire.Welcome(program.orders, self._tab_url))
        return program

    def _receive(self, program: Program, message: wire.ToServer) -> None:
        debugger = self._debugger
        program.last_seen = time.time()
        match message:
            case wire.Reply():
                with suppress(KeyError, futures.InvalidStateError):
                    self._replies[message.id].set_result(message)
            case wire.Stopped(stop):
                with debugger.changing():
                    program.run_counts[program.run_key] = stop.step + 1
                    debugger.pause(program, structs.replace(stop, id=debugger.new_stop_id()))
            case wire.Framed(frame):
                for section in frame.sections:
                    if section.picture and (section.picture.dtype, unpack(section.picture).ndim) != ("float32", 3):
                        raise ValueError("malformed frame: a picture is not 3-D float32")
                with debugger.lock:
                    program.live.add(frame)
            case _:
                with debugger.lock:
                    self._note(program, message)
                    debugger.touch()

    def _note(self, program: Program, message: wire.ToServer) -> None:
        match message:
            case wire.Reported(r):
                value = unpack(r.value) if r.value else None
                sample = Sample(program.id, r.name, r.step, r.dtype, r.shape, r.summary, value, r.handle)
                self._debugger.record(program, sample)
            case wire.Left():
                self._debugger.resume(program)
            case wire.Progress(step):
                program.step, program.run_counts[program.run_key] = step, step + 1
            case wire.Tensors(infos):
                for info in infos:
                    program.declare(info)
            case wire.SourceFile(path, lines):
                program.sources.add_file(path, lines)
            case wire.Logged(step, text):
                program.write_log(step, text)
            case wire.Notice(key, text):
                program.notices.pop(key, None)
                if text and len(program.notices) < _NOTICES:
                    program.notices[key] = text
            case wire.Sampled(health):
                program.health.add(health, program.catalog)
            case wire.Found(finding):
                program.health.find(finding)
            case wire.Joined(job, rank):
                self._debugger.join(program, job, rank)
