"""Whole runs, graphs and values, reassembled from the stock client's stream of chunks."""

import math
from typing import Any

import msgspec
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, graph_pb2

from ..schema.watch_keys import parse_watch_key
from ..tensors import limits
from ..tensors.dtypes import TENSORFLOW_TYPES, Array
from ..tensors.packing import Packed, unpack

_MOST_CHUNKS = 1 << 16
_MOST_UNFINISHED = 4096
_MOST_AXES = 254  # TensorFlow's own limit.


class RunStart(msgspec.Struct):
    """The client's message as each `Session.run` begins."""

    input_names: list[str] = []
    output_names: list[str] = []
    target_nodes: list[str] = []
    session_run_index: int = -1
    grpc_path: str = ""


class Graph(msgspec.Struct, frozen=True):
    """The part of a run's graph that is on one device."""

    device: str
    graph_def: Any


class Value(msgspec.Struct, frozen=True):
    """A tensor's value. Without an `array`, it is uninitialized or of a type that holds no data to show."""

    gate: tuple[str, int, str]
    device: str
    dtype: str
    shape: tuple[int, ...]
    array: Array | None
    initialized: bool = True


class _Chunk(msgspec.Struct, rename="camel"):
    device: str = ""
    num_chunks: int = 1
    chunk_index: int = 0


_CHUNK = msgspec.json.Decoder(_Chunk)


class Reassembler:
    """The collector of one stream's chunks, in which those of tensors computed in parallel arrive interleaved."""

    def __init__(self) -> None:
        self._unfinished: dict[tuple[object, ...], dict[int, Any]] = {}
        self._bytes: dict[tuple[object, ...], int] = {}

    def add(self, data: bytes) -> RunStart | Graph | Value | None:
        """Take one message, and return what it completes, if anything. Raise ValueError if it is malformed."""
        try:
            event = event_pb2.Event.FromString(data)
            match event.WhichOneof("what"):
                case "summary" if event.summary.value:
                    return self._value(event, len(data))
                case "log_message":
                    return msgspec.json.decode(event.log_message.message, type=RunStart)
                case "graph_def":
                    return self._graph(event.graph_def)
        except (DecodeError, msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"malformed event: {error}") from None
        raise ValueError("malformed event: it has no run metadata, graph or value")

    def _graph(self, chunk: bytes) -> Graph | None:
        fields = chunk.split(b"|", 3)
        if len(fields) != 4 or fields[0].count(b",") < 2:
            raise ValueError("malformed graph chunk: it lacks the hash,device,time|index|count| header")
        parts = self._collect((fields[0],), int(fields[1]), int(fields[2]), fields[3], len(chunk))
        if parts is None:
            return None
        device = fields[0].partition(b",")[2].rpartition(b",")[0].decode()
        return Graph(device, graph_pb2.GraphDef.FromString(b"".join(parts)))

    def _value(self, event: Any, size: int) -> Value | None:
        value = event.summary.value[0]
        gate = parse_watch_key(value.node_name)
        chunk = _CHUNK.decode(value.metadata.plugin_data.content or b"{}")
        key = (chunk.device, value.node_name, event.wall_time)
        tensors = self._collect(key, chunk.chunk_index, chunk.num_chunks or 1, value.tensor, size)
        if tensors is None:
            return None
        number = tensors[0].dtype % 100
        dtype = TENSORFLOW_TYPES.get(number, f"type {number}")
        shape = tuple(dim.size for dim in tensors[0].tensor_shape.dim)
        if len(shape) > limits.RANK or dtype in ("resource", "variant") or number not in TENSORFLOW_TYPES:
            return Value(gate, chunk.device, dtype, shape[:_MOST_AXES], None)
        data = b"".join(tensor.tensor_content for tensor in tensors)
        strings = tuple(item for tensor in tensors for item in tensor.string_val) if dtype == "string" else ()
        if not data and not strings and math.prod(shape):
            return Value(gate, chunk.device, dtype, shape, None, initialized=False)
        return Value(gate, chunk.device, dtype, shape, unpack(Packed(dtype.removeprefix("q"), shape, data, strings)))

    def _collect(self, key: tuple[object, ...], index: int, count: int, part: Any, size: int) -> list[Any] | None:
        if not 0 <= index < count <= _MOST_CHUNKS:
            raise ValueError(f"malformed chunk: number {index} of {count}")
        if count == 1:
            return [part]
        key = (*key, count)
        parts = self._unfinished.setdefault(key, {})
        if index in parts:
            raise ValueError(f"malformed chunk: number {index} came twice")
        parts[index] = part
        self._bytes[key] = self._bytes.get(key, 0) + size
        if len(self._bytes) > _MOST_UNFINISHED or sum(self._bytes.values()) > limits.STOCK_TENSOR_BYTES:
            raise ValueError(f"tensors in transit may have at most {limits.STOCK_TENSOR_BYTES:,} bytes together")
        if len(parts) < count:
            return None
        del self._unfinished[key], self._bytes[key]
        return [parts[place] for place in range(count)]
