"""Which faults of a long run are kept."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from tb_debugger_plugin.agent.faults.retention import FIRSTS, NEWEST, Retention


@given(st.lists(st.tuples(st.integers(0, 12), st.booleans()), max_size=60))
def test_what_is_kept_is_bounded_and_has_the_causes(faults):
    retention, dropped, first_of, head, streak = Retention(), [], {}, None, None
    for number, (origin, continues) in enumerate(faults):
        dropped += retention.add(number, origin, continues)
        first_of.setdefault(origin, number)
        head, streak = (head, head) if continues and number else (number, streak)
        wanted = {*range(number + 1)[-NEWEST:], head, streak, *itertools.islice(first_of.values(), FIRSTS - 1)}
        assert wanted - {None} <= set(retention.items) and len(retention.items) <= NEWEST + FIRSTS
        assert sorted([*retention.items, *dropped]) == list(range(number + 1))
