import contextlib

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import stock_wire

from tb_debugger_plugin.protocol import handshake, native
from tb_debugger_plugin.protocol.stock_events import Reassembler
from tb_debugger_plugin.schema.messages import Hello, Launch, Logged, Progress
from tb_debugger_plugin.schema.moment import Moment
from tb_debugger_plugin.tensors import limits

ARRAYS = {"a": np.arange(12).reshape(3, 4), "b": np.arange(7) * 2}
CHUNKS = [*stock_wire.value_chunks("a", ARRAYS["a"], 5), *stock_wire.value_chunks("b", ARRAYS["b"], 3)]
HELLO = Hello("id", Launch("by hand"))


@given(st.permutations(CHUNKS))
def test_interleaved_chunks_come_together_in_any_order(chunks):
    values = filter(None, map(Reassembler().add, chunks))
    assert {value.gate[0]: value.array.tolist() for value in values} == {k: v.tolist() for k, v in ARRAYS.items()}


@given(st.sampled_from([*CHUNKS, stock_wire.run_start(), *stock_wire.value_chunks("c", np.ones(2))]), st.data())
def test_a_damaged_event_is_read_or_refused(event, data):
    place = data.draw(st.integers(0, len(event) - 1))
    with contextlib.suppress(ValueError):
        whole = Reassembler().add(event[:place] + data.draw(st.binary(max_size=2)) + event[place + 1 :])
        assert getattr(whole, "array", None) is None or whole.array.shape == whole.shape


@given(st.text(), st.integers(0, 3))
def test_our_own_messages_survive_chunking(text, megabytes):
    sent = [Logged(Moment(1), text + "x" * megabytes * limits.MIB), HELLO]
    assert list(native.messages([chunk for each in sent for chunk in native.chunks(each)], native.TO_SERVER)) == sent


def test_text_that_is_not_unicode_still_travels():
    assert next(native.messages(native.chunks(Logged(Moment(), "a\udc80")), native.TO_SERVER)).text == r"a\udc80"


def call(board, method, messages, version=native.VERSION):
    with grpc.insecure_channel(board.address, [("grpc.enable_http_proxy", 0)]) as channel:
        return list(
            channel.stream_stream(method)(iter(messages), metadata=[(handshake.VERSION_KEY, version)], timeout=60)
        )


STOCK, OURS = "/tensorflow.EventListener/SendEvents", f"/{native.SERVICE}/{native.METHOD}"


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
