"""What the debugger's port makes of streams that are malformed, of another version, or too many."""

import grpc
import numpy as np
import pytest
from support import stock_wire

from tb_debugger_plugin.protocol import handshake, native
from tb_debugger_plugin.schema.messages import Hello, Launch, Progress
from tb_debugger_plugin.schema.moment import Moment
from tb_debugger_plugin.tensors import limits

ARRAYS = {"a": np.arange(12).reshape(3, 4), "b": np.arange(7) * 2}
CHUNKS = [*stock_wire.value_chunks("a", ARRAYS["a"], 5), *stock_wire.value_chunks("b", ARRAYS["b"], 3)]
HELLO = Hello("id", Launch("by hand"))
STOCK = "/tensorflow.EventListener/SendEvents"
OURS = f"/{native.SERVICE}/{native.METHOD}"


def call(board, method, messages, version=native.VERSION):
    with grpc.insecure_channel(board.address, [("grpc.enable_http_proxy", 0)]) as channel:
        return list(
            channel.stream_stream(method)(iter(messages), metadata=[(handshake.VERSION_KEY, version)], timeout=60)
        )


def test_a_malformed_message_ends_its_own_stream_only(board):
    board.get("ack")
    too_large = [b"\x01" + bytes(4 * limits.MIB)] * (limits.MESSAGE_BYTES // limits.MIB // 4 + 1)
    for method, messages, reason in [
        (STOCK, [b"\xff\xff"], "malformed event"),
        (STOCK, [CHUNKS[0], CHUNKS[0]], "came twice"),
        (OURS, [b"\x00\xc1"], "malformed message"),
        (OURS, native.chunks(Progress(Moment(1))), "greeting"),
        (OURS, too_large, "at most"),
    ]:
        with pytest.raises(grpc.RpcError, match=reason) as refusal:
            call(board, method, messages)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert len(call(board, STOCK, [stock_wire.run_start(), *CHUNKS])) == 3


def test_another_version_of_our_client_is_told_what_to_do(board):
    with pytest.raises(grpc.RpcError, match="version 0: install the same release"):
        call(board, OURS, native.chunks(HELLO), version="0")


def test_past_the_limit_the_oldest_finished_program_makes_room(board):
    for number in range(limits.PROGRAMS + 1):
        call(board, OURS, native.chunks(Hello(str(number), Launch(f"run{number}"))))
    programs = board.state()["programs"]
    assert (len(programs), programs[0]["name"]) == (limits.PROGRAMS, "run1")
