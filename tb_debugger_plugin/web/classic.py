"""The routes of TensorBoard's first Debugger. They are public: scripts rely on them."""

import json
import select
import socket

from google.protobuf import text_format
from tensorboard.compat.proto import graph_pb2
from werkzeug import Request, Response

from ..engine import commands, inspection
from ..engine.debugger import Debugger
from ..engine.pauses import Pause
from ..engine.program import DeviceGraph, Program
from ..engine.sources import SourceManager
from ..engine.store import Sample
from ..schema.catalog import is_library
from ..schema.control import Breakpoint
from ..schema.moment import older_note
from ..schema.watch_keys import DEBUG_OP, name_of_watch, parse_watch_key, watch_of_name
from ..tensors import limits, slicing
from ..tensors.dtypes import Array
from ..tensors.queries import Statistics
from . import classic_values
from .routing import Handler, as_json, integer, required

_ACTIONS = ("break", "watch")


class ClassicRoutes:
    """The routes that docs/reference/routes.md describes, apart from the health pills."""

    def __init__(self, debugger: Debugger) -> None:
        self._debugger = debugger

    def routes(self, host: str | None, port: int) -> dict[str, Handler]:
        return {
            "/debugger_grpc_host_port": lambda _: as_json({"host": host, "port": port}),
            "/comm": self._comm,
            "/ack": self._ack,
            "/gated_grpc": self._gated_grpc,
            "/debugger_graph": self._debugger_graph,
            "/tensor_data": self._tensor_data,
            "/source_code": self._source_code,
        }

    def _program(self, request: Request) -> Program | None:
        return self._debugger.find(request.args.get("program"))

    def _comm(self, request: Request) -> Response:
        position = integer(request, "pos")
        if position < 1:
            raise ValueError(f"pos counts from 1, so it cannot be {position}")

        def message() -> Pause | None:
            program = self._program(request)
            return program.pauses.at(position) if program else None

        while not self._debugger.wait_for(message, timeout=2) and not _has_hung_up(request):
            pass
        with self._debugger.lock:
            pause = message()
        return as_json(classic_values.message(pause)) if pause else as_json({"error": "TensorBoard is closing"}, 503)

    def _ack(self, request: Request) -> Response:
        commands.acknowledge(self._debugger, self._program(request))
        return as_json({})

    def _gated_grpc(self, request: Request) -> Response:
        mode, program = required(request, "mode"), self._program(request)
        if mode == "set_state":
            return self._set_state(request, program)
        with self._debugger.lock:
            table = program.breakpoints if program else self._debugger.default_breakpoints
            names = dict.fromkeys(each.tensor for each in table if each.action == "break" and each.tensor)
            breakpoints = list(map(watch_of_name, names))
            if mode == "breakpoints":
                return as_json(breakpoints)
            if mode not in ("retrieve_all", "retrieve_device_names"):
                raise ValueError(f"Unrecognized mode for the gated_grpc route: {mode}")
            graphs = _graphs(request, program)
        reply: dict[str, object] = {"device_names": list(graphs)}
        if mode == "retrieve_all":
            gated = {device: graph.gated for device, graph in graphs.items()}
            reply |= {"gated_grpc_tensors": gated, "breakpoints": breakpoints}
        return as_json(reply)

    def _set_state(self, request: Request, program: Program | None) -> Response:
        node, slot = required(request, "node_name"), integer(request, "output_slot")
        debug_op, state = required(request, "debug_op"), required(request, "state")
        if state not in (*_ACTIONS, "disable"):
            raise ValueError(f"Unrecognized new state for {node}:{slot}:{debug_op}: {state}")
        if not node:
            raise ValueError("node_name is empty")
        name = name_of_watch(node, slot, debug_op)
        added = [] if state == "disable" else [Breakpoint(name, "break" if state == "break" else "watch")]

        def removed(point: Breakpoint) -> bool:
            return point.tensor == name and point.action in _ACTIONS

        commands.edit_breakpoints(self._debugger, program, added, removed, not request.args.get("program"))
        return as_json({"node_name": node, "output_slot": slot, "debug_op": debug_op, "state": state})

    def _debugger_graph(self, request: Request) -> Response:
        device = request.args.get("device_name")
        if not device:
            return Response("None", mimetype="text/x-protobuf")
        with self._debugger.lock:
            graphs = _graphs(request, self._program(request))
        if device not in graphs:
            raise ValueError(f"that run has no graph on the device {device!r:.200}; its devices are {list(graphs)}")
        graph = graph_pb2.GraphDef.FromString(graphs[device].graph_def)
        return Response(text_format.MessageToString(graph), mimetype="text/x-protobuf")

    def _tensor_data(self, request: Request) -> Response:
        try:
            samples, older = self._samples(request)
            data = self._read_tensor(request, samples)
        except (IndexError, ValueError) as error:
            kind = "IndexError" if isinstance(error, IndexError) else "ValueError"
            return as_json({"tensor_data": None, "error": {"type": kind, "message": str(error)}}, 400)
        return as_json({"tensor_data": data, "error": None} | ({"older": older} if older else {}))

    def _samples(self, request: Request) -> tuple[list[Sample], str]:
        """Return the samples asked for, and a remark if even the tensor's latest value is not of the present moment."""
        name = name_of_watch(*parse_watch_key(required(request, "watch_key")))
        text, mapping = request.args.get("slicing", ""), request.args.get("mapping", "")
        if mapping not in ("", "none", "None", "image/png", "health-pill"):
            raise ValueError(f"mapping must be image/png, health-pill or empty, not {mapping!r:.40}")
        slicing.parse(text)
        with self._debugger.lock:
            program = self._program(request)
            history = self._debugger.store.history(program.id, program.catalog.resolve(name) or name) if program else []
        if program is None or not history:
            raise ValueError(f"no value of {name!r:.200} has been recorded: set a breakpoint or a watch on it")
        older = older_note({name: history[-1].moment}, program.moment)
        return _pick(history, request.args.get("time_indices") or "-1"), older

    def _read_tensor(self, request: Request, samples: list[Sample]) -> object:
        text, mapping = request.args.get("slicing", ""), request.args.get("mapping", "")
        if mapping == "health-pill":
            return [self._pill(sample, text) for sample in samples]
        values: list[Array | None] = []
        allowance = limits.JSON_ELEMENTS * (8 if mapping == "image/png" else 1)
        for sample in samples:
            try:
                values.append(value := inspection.read(self._debugger, sample, text, allowance))
                allowance -= value.size
            except inspection.Unavailable:
                values.append(None)
        if mapping == "image/png":
            return classic_values.pictures(values)
        return [None if value is None else classic_values.listed(value) for value in values]

    def _pill(self, sample: Sample, text: str) -> object:
        if sample.summary and not slicing.parse(text):
            return classic_values.pill(sample.dtype, sample.shape, sample.summary)
        try:
            answer = inspection.ask(self._debugger, sample, text, Statistics())
        except inspection.Unavailable:
            return None
        return answer.summary and classic_values.pill(sample.dtype, answer.shape, answer.summary)

    def _source_code(self, request: Request) -> Response:
        mode = required(request, "mode")
        with self._debugger.lock:
            sources = program.sources if (program := self._program(request)) else SourceManager()
            if mode == "paths":
                return as_json({"paths": sorted(sources.files, key=is_library)})
            if mode == "content":
                if (path := required(request, "file_path")) not in sources.files:
                    raise ValueError(f"the program sent no file called {path!r:.300}")
                content = {path: list(sources.files[path])}
                return as_json({"content": content, "lineno_to_op_name_and_stack_pos": sources.ops_by_line(path)})
            if mode == "op_traceback":
                if (op := required(request, "op_name")) not in sources.stacks:
                    raise ValueError(f"the program sent no traceback for an op called {op!r:.200}")
                return as_json({"op_traceback": {op: [(frame.file, frame.line) for frame in sources.stacks[op]]}})
        raise ValueError(f"Unrecognized mode for the source_code route: {mode}")


def _has_hung_up(request: Request) -> bool:
    """Return whether the reader has gone, so that one who gave up does not keep a thread for ever."""
    connection = request.environ.get("werkzeug.socket")
    try:
        is_readable = connection and select.select([connection], [], [], 0)[0]
        return bool(connection and is_readable and not connection.recv(1, socket.MSG_PEEK))
    except OSError:
        return True
    except ValueError:  # A descriptor too high for select(), or TLS.
        return False


def _pick(history: list[Sample], text: str) -> list[Sample]:
    match slicing.parse(text):
        case []:
            return history[-1:]
        case [(slice() as span,)]:
            return history[span]
        case [(int() as place,)]:
            if not -len(history) <= place < len(history):
                raise IndexError(f"time index {place} is out of range for a history of {len(history)}")
            return [history[place]]
    raise ValueError(f"time_indices must be one index or one slice, not {text!r:.40}")


def _graphs(request: Request, program: Program | None) -> dict[str, DeviceGraph]:
    text = required(request, "run_key")
    try:
        key = json.loads(text)
    except ValueError:
        key = None
    if not (isinstance(key, list) and len(key) == 3 and all(isinstance(part, str) for part in key)):
        raise ValueError(f"run_key must be a JSON list of three strings, not {text!r:.100}")
    if program is None or tuple(key) not in program.run_counts:
        raise ValueError(f"no run has the key {text:.200}")
    if not program.capabilities.has_layers:
        return dict(program.graphs.get((key[0], key[1], key[2]), {}))
    return _graphs_of_catalog(program)


def _graphs_of_catalog(program: Program) -> dict[str, DeviceGraph]:
    graphs: dict[str, graph_pb2.GraphDef] = {}
    gated: dict[str, list[tuple[str, str, int, str]]] = {}
    for info in program.catalog.tensors.values():
        node, slot, _ = watch_of_name(info.name)
        op, device = info.op or info.kind, program.device_of(info)
        graphs.setdefault(device, graph_pb2.GraphDef()).node.add(name=node, op=op, input=info.inputs, device=device)
        gated.setdefault(device, []).append((node, op, slot, DEBUG_OP))
    return {device: DeviceGraph(graph.SerializeToString(), gated[device]) for device, graph in graphs.items()}
