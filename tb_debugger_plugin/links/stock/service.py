"""The gRPC service that TensorFlow's stock client calls with its streams, sources and tracebacks."""

import logging
import os
from collections.abc import Iterator

import grpc
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import debug_pb2

from ...engine import intake
from ...engine.debugger import Debugger
from ...engine.link import Client
from ...protocol import stock as wire
from ...protocol.stock_events import Graph, Reassembler, RunStart, Value
from ...schema import messages
from ...schema.catalog import Line
from ...tensors import limits
from ..listener import Admit
from .gates import Gates
from .graphs import read_graph, read_stacks
from .link import StockLink

_logger = logging.getLogger(__name__)
_NO_TOKEN = "this TensorBoard needs a token, which the stock client cannot send: add --debugger_allow_stock_client"


def admit_nobody(context: grpc.ServicerContext) -> None:
    """Abort every call, as the `Admit` of a port that has a token."""
    context.abort(grpc.StatusCode.UNAUTHENTICATED, _NO_TOKEN)


class StockService:
    """The handlers of the client's calls. They work out which program each is from, as the client does not say."""

    def __init__(self, debugger: Debugger, client: Client, admit: Admit) -> None:
        self.debugger, self._client, self._admit = debugger, client, admit
        # These calls do not say whose they are. They precede the graphs of the program that made them.
        self.stacks: dict[str, tuple[Line, ...]] = {}
        self.files: dict[str, list[str]] = {}
        self.graph_version = 0
        self._links: dict[str, StockLink] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "SendEvents": grpc.stream_stream_rpc_method_handler(self._events),
            "SendTracebacks": grpc.unary_unary_rpc_method_handler(self._tracebacks),
            "SendSourceFiles": grpc.unary_unary_rpc_method_handler(self._source_files),
        }
        return grpc.method_handlers_generic_handler(wire.SERVICE, methods)

    def link_for(self, run: RunStart | None, has_graphs: bool = False) -> StockLink:
        """Return the link for a run's address suffix. A worker's stream has no run, and gets the one that ran last."""
        self._links = {key: link for key, link in self._links.items() if link.program.id in self.debugger.programs}
        latest = max(self._links, key=lambda key: self._links[key].program.last_seen, default="")
        path = run.grpc_path if run else latest
        link = self._links.get(path)
        if link and run and link.is_of_another_process(run, has_graphs):
            if link.program.link:
                link.tell(messages.Goodbye("ended", "Another process has taken its place on this address."))
            link = None
        if link is None:
            link = self._links[path] = StockLink(self.debugger, self._launch(path), self._client)
        return link

    def _launch(self, path: str) -> messages.Launch:
        """Return a launch, which the client does not send. The script is the user's first file in any op's stack."""
        lines = (line for stack in self.stacks.values() for line in stack if not line.library)
        folder, script = os.path.split(next((line.file for line in lines), ""))
        return messages.Launch(path.strip("/") or "TensorFlow session", folder, (script,) if script else ())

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
            if stream.link and not stream.is_worker:
                stream.link.end_run()


class _Stream:
    """One local run, or all the runs of a distributed worker."""

    def __init__(self, service: StockService, context: grpc.ServicerContext) -> None:
        self._service, self._debugger, self._context = service, service.debugger, context
        self.link: StockLink | None = None
        self._gates = Gates()
        self._early_graphs: list[Graph] = []
        self.is_worker = False

    def answer(self, event: RunStart | Graph | Value) -> bytes | None:
        """Return the one reply that the client waits for, or None if it waits for none."""
        if isinstance(event, RunStart):
            return self._start_run(event)
        if isinstance(event, Graph) and self.link is None and "/job:localhost/" in event.device:
            if len(self._early_graphs) >= limits.PROGRAMS:
                raise ValueError("malformed stream: graphs without a run")
            self._early_graphs.append(event)
            return b""
        link = self._open(None) if self.link is None or self.is_worker else self.link
        if isinstance(event, Graph):
            self._add_graph(link, event)
        else:
            awaits_reply = event.gate not in link.ungated
            if awaits_reply:
                self._gates.saw(event.gate)
            link.receive(event, self._context)
            if not awaits_reply:
                return None
        with self._debugger.lock:
            return self._gates.open_more(link.wanted_gates(self.is_worker))

    def _open(self, run: RunStart | None) -> StockLink:
        with self._debugger.lock:
            link = self.link = self._service.link_for(run, bool(self._early_graphs))
            self.is_worker = run is None
            if not self.is_worker:
                self._gates = link.gates
                link.open_runs += 1
        return link

    def _start_run(self, run: RunStart) -> bytes:
        link = self.link or self._open(run)
        graphs, self._early_graphs = self._early_graphs, []
        with self._debugger.lock:
            link.start_run(run, bool(graphs), self._service.graph_version)
        for graph in graphs:
            self._add_graph(link, graph)
        if not link.program.sources.files:
            self._adopt_sources(link)
        link.pause_at_start(self._context)
        with self._debugger.lock:
            return self._gates.set_exactly(link.wanted_gates(False))

    def _add_graph(self, link: StockLink, graph: Graph) -> None:
        stacks = self._service.stacks or link.program.sources.stacks
        device_graph, infos, ungated = read_graph(graph.device, graph.graph_def, stacks)
        with self._debugger.lock:
            self._adopt_sources(link)
            link.add_graph(graph.device, device_graph, infos, ungated)
            self._gates.forget_open()

    def _adopt_sources(self, link: StockLink) -> None:
        sources = link.program.sources
        with self._debugger.lock:
            for path, lines in self._service.files.items():
                if sources.files.get(path) is not lines:
                    link.tell(messages.SourceFile(path, lines))
            link.tell(intake.OpStacks(self._service.stacks))
