import pytest


@pytest.fixture
def same_in_every_mode(modes, script):
    """The source must print and exit the same plain, idle, under `check` and with breakpoints on everything."""
    return lambda framework, *pieces, status=0: modes.same_in_every_mode(framework, script(*pieces), status=status)
