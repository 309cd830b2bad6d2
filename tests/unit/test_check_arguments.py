"""`tbdbg.check` refuses a bad argument before it attaches."""

import pytest

import tb_debugger_plugin as tbdbg


@pytest.mark.parametrize("given", [0, -1, float("nan"), float("inf"), "high", None])
def test_a_bad_sensitivity_is_refused(given):
    with pytest.raises(ValueError, match="spike_sensitivity must be a number above 0"):
        tbdbg.check("spike", spike_sensitivity=given)
