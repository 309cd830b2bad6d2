"""The public functions in a program that has not attached."""

import pytest

import tb_debugger_plugin as tbdbg


def test_unattached_the_functions_do_nothing_and_bad_arguments_are_named():
    thing = object()
    assert tbdbg.watch("thing", thing) is thing
    assert tbdbg.breakpoint() is tbdbg.step() is None
    with pytest.raises(ValueError, match="break_on must be"):
        tbdbg.attach(break_on="nan")
    with pytest.raises(TypeError, match="address must be a string"):
        tbdbg.attach(6064)
