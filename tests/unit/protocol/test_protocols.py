import contextlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import stock_wire

from tb_debugger_plugin.protocol import native
from tb_debugger_plugin.protocol.stock_events import Reassembler
from tb_debugger_plugin.schema.messages import Hello, Launch, Logged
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
