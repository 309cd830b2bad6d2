"""Our agent's private protocol: typed MessagePack messages, in chunks, over one gRPC stream."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from ..schema.messages import ToProgram, ToServer
from ..schema.text import all_printable
from ..tensors import limits

VERSION = "9"
SERVICE, METHOD = "tb_debugger.Debugger", "Attach"

# gRPC's own threads send and answer pings, so a link stays up while Python is busy, and a silent one
# is given up within 20 s.
CHANNEL_OPTIONS = [
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.http2.max_ping_strikes", 0),
]

_CHUNK_BYTES = limits.MIB
_MORE, _LAST = b"\x01", b"\x00"


TO_PROGRAM: msgspec.msgpack.Decoder[ToProgram] = msgspec.msgpack.Decoder(ToProgram)
TO_SERVER: msgspec.msgpack.Decoder[ToServer] = msgspec.msgpack.Decoder(ToServer)


def chunks(message: ToProgram | ToServer) -> list[bytes]:
    try:
        data = msgspec.msgpack.encode(message)
    except UnicodeEncodeError:  # A path or an error text can hold bytes that are not Unicode.
        data = msgspec.msgpack.encode(all_printable(msgspec.to_builtins(message, builtin_types=[bytes])))
    starts = range(0, len(data), _CHUNK_BYTES)
    return [(_LAST if start == starts[-1] else _MORE) + data[start : start + _CHUNK_BYTES] for start in starts]


def messages(stream: Iterable[bytes], decoder: msgspec.msgpack.Decoder[Any]) -> Iterator[Any]:
    """Yield the messages of a stream of chunks. Raise ValueError at the first that is malformed or too large."""
    data = bytearray()
    for chunk in stream:
        if chunk[:1] not in (_MORE, _LAST):
            raise ValueError("malformed message: a chunk lacks its header")
        data += memoryview(chunk)[1:]
        if len(data) > limits.MESSAGE_BYTES:
            raise ValueError(f"a message may have at most {limits.MESSAGE_BYTES:,} bytes")
        if chunk[:1] == _LAST:
            try:
                message = decoder.decode(data)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ValueError(f"malformed message: {error}") from None
            data = bytearray()
            yield message
