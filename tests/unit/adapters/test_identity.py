from hypothesis import given
from hypothesis import strategies as st

from tb_debugger_plugin.adapters.common.identity import free_name


@given(st.integers(0, 3000), st.sets(st.integers(1, 3000)))
def test_a_new_name_is_free_and_is_the_first_free_one_among_a_few(count, gaps):
    numbers = set(range(1, count + 1)) - gaps
    taken = {"fc" if number == 1 else f"fc_{number}" for number in numbers}
    first = min(set(range(1, count + 2)) - numbers)
    name = free_name("fc", taken.__contains__)
    assert name not in taken
    if first <= 16 or first > count:
        assert name == ("fc" if first == 1 else f"fc_{first}")
