"""`blame` is given a made-up fault whose guilty rows are known, and must never name an innocent one."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tb_debugger_plugin.agent.faults import examples
from tb_debugger_plugin.agent.faults.origins import TracedOp
from tb_debugger_plugin.agent.values import Flaws, Value

LAYOUTS = {
    "rows first": lambda table: table,
    "rows second": lambda table: table.T,
    "merged, rows outside": lambda table: table.reshape(-1),
    "merged, rows inside": lambda table: table.T.reshape(-1),
    "reordered": lambda table: np.roll(table, 1, 0),
    "reduced": lambda table: table.sum(),
}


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
    trials = []

    def trial(rows):
        trials.append(rows)
        return not guilty.isdisjoint(rows)

    found = examples.blame(chain, size, trial)
    assert sorted(found.rows) == sorted(guilty)
    assert len(trials) <= 32
    assert all(len(rows) == size and all(rows[row] == row for row in rows) for rows in trials)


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

    found = examples.blame(chain, size, trial)
    assert cleared.isdisjoint(found.rows) and bool(found.rows) != bool(found.why_not)


@given(faults())
def test_a_fault_that_comes_with_any_rows_blames_none(fault):
    size, _, chain = fault
    assert not examples.blame(chain, size, lambda rows: True).rows


def test_of_two_rows_that_only_fail_together_no_other_is_blamed():
    found = examples.blame(origin_of(np.nan), 8, lambda rows: {1, 6} <= set(rows))
    assert set(found.rows) <= {1, 6}


def test_without_trials_the_rows_come_worst_first_unless_another_axis_could_be_meant():
    table = np.zeros((4, 5))
    table[1, 0] = table[3, :2] = np.nan
    assert examples.blame(origin_of(table), 4, None).rows == [3, 1]
    assert examples.blame(origin_of(table.T), 4, None, axis=1).rows == [3, 1]
    assert "cannot be matched" in examples.blame(origin_of(table[:, :4]), 4, None).why_not
