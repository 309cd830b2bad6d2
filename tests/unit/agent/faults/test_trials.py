"""The searches get a made-up pass whose guilty rows are known, and must never name an innocent one."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tb_debugger_plugin.agent.contract import Outcome, RecordedPass, RowSources
from tb_debugger_plugin.agent.faults import examples, trials
from tb_debugger_plugin.agent.faults.nonfinite.origins import TracedOp
from tb_debugger_plugin.agent.faults.spikes.guilty_rows import calm_level, find_excess
from tb_debugger_plugin.agent.values import Flaws, Value

LAYOUTS = {
    "rows first": lambda table: table,
    "rows second": lambda table: table.T,
    "merged, rows outside": lambda table: table.reshape(-1),
    "merged, rows inside": lambda table: table.T.reshape(-1),
    "reordered": lambda table: np.roll(table, 1, 0),
    "reduced": lambda table: table.sum(),
}


class MadeUpPass(RecordedPass):
    """Its one input holds each row's own number, and `answer` is given those: a loss, or whether the fault comes."""

    size = can_run = None

    def __init__(self, size, answer):
        self.size, self.can_run, self._answer = size, answer is not None, answer

    def rows(self, count):
        return [np.arange(count, dtype="int64")]

    def run(self, batch, *, gradients=False, outputs=False):
        answer = self._answer(batch[0].tolist())
        return None if answer is None else Outcome(loss=answer, has_fault=bool(answer))

    def row_sources(self, guilty):
        return RowSources([100 + row for row in range(self.size)], "the table")


def blame(chain, size, trial, axis=0):
    return examples.blame_rows(MadeUpPass(size, trial), chain, axis)


@st.composite
def faults(draw):
    """Gives the batch's size, its guilty rows, and the origin. Some other rows have bad values that do no harm."""
    size, width = draw(st.integers(2, 64)), draw(st.integers(1, 8))
    guilty = draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=min(2, size // 2)))
    table = np.zeros((size, width))
    for row in guilty | draw(st.sets(st.integers(0, size - 1), max_size=2)):
        table[row, : draw(st.integers(1, width))] = np.nan
    return size, guilty, origin_of(LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](table))


def origin_of(output):
    return [TracedOp("log", "log", "forward", (), Flaws(nan=True), Value(np.asarray(output)))]


@given(faults())
def test_trials_name_exactly_the_guilty_rows(fault):
    size, guilty, chain = fault
    tried = []

    def trial(rows):
        tried.append(rows)
        return not guilty.isdisjoint(rows)

    found = blame(chain, size, trial)
    assert sorted(found.rows) == sorted(guilty)
    assert len(tried) <= 32
    assert all(len(rows) == size and all(rows[row] == row for row in rows) for rows in tried)


@given(faults(), st.integers(2, 12))
def test_trials_that_fail_part_way_name_no_innocent_row_that_they_have_cleared(fault, working):
    size, guilty, chain = fault
    cleared, count = set(), 0

    def trial(rows):
        nonlocal count
        if (count := count + 1) > working:
            return None
        cleared.update(rows if guilty.isdisjoint(rows) else ())
        return not guilty.isdisjoint(rows)

    found = blame(chain, size, trial)
    assert cleared.isdisjoint(found.rows) and bool(found.rows) != bool(found.why_not)


@given(faults())
def test_a_fault_that_comes_with_any_rows_blames_none(fault):
    size, _, chain = fault
    assert not blame(chain, size, lambda rows: True).rows


def test_of_two_rows_that_only_fail_together_no_other_is_blamed():
    found = blame(origin_of(np.nan), 8, lambda rows: {1, 6} <= set(rows))
    assert set(found.rows) <= {1, 6}


def test_without_trials_the_rows_come_worst_first_unless_another_axis_could_be_meant():
    table = np.zeros((4, 5))
    table[1, 0] = table[3, :2] = np.nan
    assert blame(origin_of(table), 4, None).rows == [3, 1]
    assert blame(origin_of(table.T), 4, None, axis=1).rows == [3, 1]
    assert "cannot be matched" in blame(origin_of(table[:, :4]), 4, None).why_not


def test_guilty_rows_are_named_by_their_place_in_the_data_set_unless_the_origin_is_unsure():
    recorded = MadeUpPass(8, lambda rows: 5 in rows)
    assert examples.find(recorded, origin_of(np.nan)).text.startswith("It is in example 105 of the table")
    assert not examples.find(recorded, origin_of(np.nan), is_sure=False).worst_first


def test_a_kept_batch_has_the_rows_that_fit_and_is_repeated_to_fill_a_later_pass():
    kept = trials.kept_batch(MadeUpPass(8, sum), most_bytes=3 * 8)
    assert trials.run_on(MadeUpPass(5, sum), kept, gradients=False).loss == 0 + 1 + 2 + 0 + 1
    assert trials.run_on(MadeUpPass(5, sum), [each.astype("float32") for each in kept], gradients=False) is None
    assert trials.kept_batch(MadeUpPass(8, sum), most_bytes=7) == []


def excess_of(losses):
    whole = sum(losses) / len(losses)
    recorded = MadeUpPass(len(losses), lambda rows: sum(losses[row] for row in rows) / len(rows))
    return find_excess(recorded, "loss", whole, calm_level(1, 2, whole))


@given(
    st.integers(8, 256).flatmap(
        lambda n: st.tuples(st.just(n), st.lists(st.integers(0, n - 1), min_size=1, max_size=3, unique=True))
    )
)
def test_the_rows_that_carry_a_spike_are_found_worst_first(case):
    size, guilty = case
    losses = [1 + 0.5 * math.sin(row) for row in range(size)]
    for place, row in enumerate(guilty):
        losses[row] = 1e5 / (place + 1)
    excess = excess_of(losses)
    assert list(excess.rows) == guilty and excess.share > 0.95


def test_an_excess_all_over_the_batch_is_said_to_be_so():
    excess = excess_of([100.0 + row for row in range(64)])
    assert excess.is_widespread and len(excess.rows) == 1 and excess.rows[0] > 50
    assert not find_excess(MadeUpPass(64, lambda rows: None), "loss", 100, 2).rows
