"""The rule that a unit test starts no process, which keeps `make quick` quick."""

import sys

import pytest

_RULE = "a test that starts a process belongs in tests/e2e"
_STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}
_running = []


def _refuse_processes(event, _):
    if _running and event in _STARTS:
        pytest.fail(_RULE)


@pytest.fixture(scope="session")
def _audited():
    sys.addaudithook(_refuse_processes)


@pytest.fixture(autouse=True)
def _no_processes(_audited, request):
    _running.append(request.node)
    yield
    _running.clear()


@pytest.fixture
def spawn():
    """Fail, since every fixture that starts a process builds on this one."""
    pytest.fail(_RULE)
