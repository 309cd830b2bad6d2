"""The gRPC service that TensorFlow's stock client speaks: its streams, sources and tracebacks."""

import logging
from collections.abc import Iterator

import grpc
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import debug_pb2

from ...engine.debugger import Debugger
from ...engine.program import Client
from ...protocol import stock as wire
from ...protocol.stock_events import Graph, Reassembler, RunStart, Value
from ...schema.catalog import Line
from ...tensors import limits
from .gates import Gates
from .graphs import read_graph, read_stacks
from .link import StockDoor

_logger = logging.getLogger(__name__)


class StockService:
    def __init__(self, debugger: Debugger, client: Client, refusal: str | None) -> None:
        """With a `refusal`, every call gets it as its error."""
        self.debugger, self._client, self._refusal = debugger, client, refusal
        # These calls do not say whose they are. They precede the graphs of the program that made them.
        self.stacks: dict[str, tuple[Line, ...]] = {}
        self.files: dict[str, list[str]] = {}
        self.graph_version = 0
        self._doors: dict[str, StockDoor] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "SendEvents": grpc.stream_stream_rpc_method_handler(self._events),
            "SendTracebacks": grpc.unary_unary_rpc_method_handler(self._tracebacks),
            "SendSourceFiles": grpc.unary_unary_rpc_method_handler(self._source_files),
        }
        return grpc.method_handlers_generic_handler(wire.SERVICE, methods)

    def door_for(self, path: str | None) -> StockDoor:
        """By address suffix. A worker's stream has none, and belongs to the program that ran last."""
        self._doors = {key: door for key, door in self._doors.items() if door.program.id in self.debugger.programs}
        if path is None:
            path = max(self._doors, key=lambda key: self._doors[key].program.last_seen, default="")
        if path not in self._doors:
            self._doors[path] = StockDoor(self.debugger, path.strip("/") or "TensorFlow session", self._client)
        return self._doors[path]

    def _admit(self, context: grpc.ServicerContext) -> None:
        if self._refusal:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, self._refusal)

    def _tracebacks(self, data: bytes, context: grpc.ServicerContext) -> bytes:
        self._admit(context)
        try:
            call = wire.CallTraceback.FromString(data)
            self.stacks, self.graph_version = read_stacks(call.graph_traceback), call.graph_version
        except DecodeError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"malformed tracebacks: {error}")
        self.files = {}
        return b""

    def _source_files(self, data: bytes, context: grpc.ServicerContext) -> bytes:
        self._admit(context)
        try:
            files = debug_pb2.DebuggedSourceFiles.FromString(data).source_files
        except DecodeError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"malformed source files: {error}")
        if sum(len(line) for lines in self.files.values() for line in lines) < limits.SOURCE_BYTES:
            self.files = self.files | {file.file_path: list(file.lines) for file in files}
        return b""

    def _events(self, events: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._admit(context)
        stream, reassembler = _Stream(self, context), Reassembler()
        try:
            for data in events:
                if (whole := reassembler.add(data)) and (reply := stream.answer(whole)) is not None:
                    yield reply
        except ValueError as error:
            _logger.warning("The debugger ended a stream: %s", error)
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except grpc.RpcError:
            pass
        finally:
            stream.end()


class _Stream:
    """One local run; or, for a distributed worker, all of its runs."""

    def __init__(self, service: StockService, context: grpc.ServicerContext) -> None:
        self._service, self._debugger, self._context = service, service.debugger, context
        self._door: StockDoor | None = None
        self._gates = Gates()
        self._early_graphs: list[Graph] = []
        self._is_worker = False

    def answer(self, event: RunStart | Graph | Value) -> bytes | None:
        """The one reply that the client waits for, or None if it waits for none."""
        if isinstance(event, RunStart):
            return self._start_run(event)
        if isinstance(event, Graph) and self._door is None and "/job:localhost/" in event.device:
            if len(self._early_graphs) >= limits.PROGRAMS:
                raise ValueError("malformed stream: graphs without a run")
            self._early_graphs.append(event)
            return b""
        door = self._door or self._open(None)
        if isinstance(event, Graph):
            self._add_graph(door, event)
        else:
            awaits_reply = event.gate not in door.ungated
            if awaits_reply:
                self._gates.saw(event.gate)
            door.receive(event, self._context)
            if not awaits_reply:
                return None
        with self._debugger.lock:
            return self._gates.open_more(door.wanted_gates(self._is_worker))

    def _open(self, path: str | None) -> StockDoor:
        with self._debugger.lock:
            door = self._door = self._service.door_for(path)
            self._is_worker = path is None
            if not self._is_worker:
                self._gates = door.gates
                door.open_runs += 1
        return door

    def _start_run(self, run: RunStart) -> bytes:
        door = self._door or self._open(run.grpc_path)
        graphs, self._early_graphs = self._early_graphs, []
        with self._debugger.lock:
            door.start_run(run, bool(graphs), self._service.graph_version)
        for graph in graphs:
            self._add_graph(door, graph)
        if not door.program.sources.files:
            self._adopt_sources(door)
        door.pause_at_start(self._context)
        with self._debugger.lock:
            return self._gates.set_exactly(door.wanted_gates(False))

    def _add_graph(self, door: StockDoor, graph: Graph) -> None:
        stacks = self._service.stacks or door.program.sources.stacks
        device_graph, infos, ungated = read_graph(graph.device, graph.graph_def, stacks)
        with self._debugger.changing():
            self._adopt_sources(door)
            door.add_graph(graph.device, device_graph, infos, ungated)
            self._gates.forget_open()

    def _adopt_sources(self, door: StockDoor) -> None:
        sources = door.program.sources
        with self._debugger.lock:
            for path, lines in self._service.files.items():
                if sources.files.get(path) is not lines:
                    sources.add_file(path, lines)
            for op, stack in self._service.stacks.items():
                sources.set_stack(op, stack)

    def end(self) -> None:
        if self._door and not self._is_worker:
            self._door.end_run()
