import numpy as np
import pytest

from tb_debugger_plugin.engine.link import Capabilities
from tb_debugger_plugin.engine.pauses import Dropped, Pause, PauseLog
from tb_debugger_plugin.engine.program import Program
from tb_debugger_plugin.engine.sources import SourceManager
from tb_debugger_plugin.engine.store import Sample, TensorStore
from tb_debugger_plugin.engine.views import sample_rows
from tb_debugger_plugin.schema.catalog import Line
from tb_debugger_plugin.schema.messages import Launch
from tb_debugger_plugin.schema.moment import Moment
from tb_debugger_plugin.tensors import limits
from tb_debugger_plugin.tensors.summary import summarize


def add(store, name, step, size=25_000):
    value = np.full(size, step, "float32")
    return store.add(Sample("1", name, Moment(step), "float32", value.shape, summarize(value), value))


def test_the_oldest_values_go_first_whichever_tensor_they_are_of_and_summaries_stay():
    store = TensorStore(limits.MIB)
    for step in range(50):
        add(store, "ab"[step % 2], step)
        assert store.used <= store.budget
    samples = sorted(store.history("1", "a") + store.history("1", "b"), key=lambda sample: sample.step)
    assert [sample.summary.mean for sample in samples] == list(range(50))
    assert [sample.step for sample in samples if sample.value is not None] == list(range(41, 50))
    assert store.dropped_values == 41


def test_a_long_history_is_thinned_without_losing_a_spike_or_a_nan():
    values = np.ones(3000)
    values[[1001, 2002]] = 50, np.nan
    history = [Sample("1", "loss", Moment(step), "", (), summarize(values[step, ...])) for step in range(3000)]
    rows = sample_rows(Program("1", Launch("train.py"), "native", Capabilities()), history)
    assert len(rows) <= 1000 and {1001, 2002} <= {each.step for each in rows}


def test_a_summarys_histogram_covers_every_channel():
    assert np.count_nonzero(summarize(np.tile([0.0, 1.0, 2.0], 2048)).bins) == 3


def test_summaries_are_bounded_too():
    store = TensorStore(limits.MIB)
    for step in range(2000):
        add(store, f"tensor{step}", step, size=1)
    assert store.used <= store.budget and len(store.names("1")) < 300
    assert store.dropped_values == 2000 - len(store.names("1"))
    store.forget("1")
    assert store.used == 0


def test_a_value_larger_than_the_budget_does_not_push_the_others_out():
    store = TensorStore(limits.MIB)
    small, large = add(store, "a", 0), add(store, "a", 1, size=limits.MIB)
    assert small.value is not None and large.value is None and large.summary.max == 1


def test_the_pause_log_says_what_it_has_dropped():
    log = PauseLog()
    for number in range(limits.MESSAGES + 2):
        log.append(Pause(number, ("", "", ""), None))
    assert log.at(3).time == 2 and log.at(limits.MESSAGES + 3) is None
    with pytest.raises(Dropped, match="oldest one kept is 3"):
        log.at(2)


def test_an_op_that_moves_leaves_its_old_line():
    sources = SourceManager()
    sources.set_stack("op", (Line("a.py", 1), Line("a.py", 5)))
    sources.set_stack("op", (Line("a.py", 1), Line("a.py", 6)))
    assert sources.ops_by_line("a.py") == {1: [("op", 0)], 6: [("op", 1)]}
