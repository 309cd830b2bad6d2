import itertools
import os
import socket
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers
from support.harness import BIN, Process, TensorBoard
from support.modes import Modes
from support.warm import WarmInterpreters

from tb_debugger_plugin.protocol import peers

pytest_plugins = ["support.checked", "support.frameworks"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.register_profile("exploring", settings.get_profile("seeded"), derandomize=False, max_examples=2000)
settings.load_profile("seeded")
# Hypothesis also draws literals from the modules that are loaded, so its examples would vary with the tests' order.
providers.is_local_module_file = lambda _: False

_WARM_HOME = pytest.StashKey()  # The folder of this run's warm interpreters, and the process that owns it.


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.stash[_WARM_HOME] = config.workerinput["warm_home"]
        return
    folder = tempfile.TemporaryDirectory(prefix="warm-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    config.stash[_WARM_HOME] = folder.name, os.getpid()


def pytest_configure_node(node):
    node.workerinput["warm_home"] = node.config.stash[_WARM_HOME]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch finds no CUDA device")


@pytest.fixture
def spawn(tmp_path):
    """Starts commands. What they printed is shown if the test fails, and none outlives it.

    The debugger hides its own errors from a program, so any test fails here if one of them printed such an error.
    """
    processes = []

    def start(*command, env=None, **options):
        processes.append(Process(command, env, cwd=tmp_path, **options))
        return processes[-1]

    start.processes = processes
    yield start
    for process in processes:
        process.kill()
        print(process.popen.args[-1], process.stdout[-3000:], process.stderr[-6000:], sep="\n")
    failed = [each for each in processes if "debugger failed" in each.stderr and not each.expects_debugger_to_fail]
    assert not failed, failed[0].stderr


@pytest.fixture
def start_tensorboard(tmp_path, spawn, warm_interpreters):
    def start(*flags, logdir=tmp_path / "logs", wait=True, **options):
        if not options.get("stock_command"):
            options["popen"] = warm_interpreters.popen("tensorboard")
        board = TensorBoard(logdir, *flags, **options)
        spawn.processes.append(board.process)
        return board.wait_until_up() if wait else board

    return start


@pytest.fixture
def board(start_tensorboard):
    return start_tensorboard()


@pytest.fixture
def outer_address():
    """This machine's own address beyond loopback."""
    known = [each for addresses in psutil.net_if_addrs().values() for each in addresses]
    found = [each.address for each in known if each.family == socket.AF_INET and not peers.is_loopback(each.address)]
    return found[0] if found else pytest.skip("this machine has no address beyond loopback")


@pytest.fixture
def script(tmp_path):
    """Writes pieces of source, each dedented, into one file."""
    numbers = itertools.count()

    def write(*pieces, name=None):
        if isinstance(pieces[0], Path):
            return pieces[0]
        path = tmp_path / (name or f"train{next(numbers) or ''}.py")
        path.write_text("\n".join(textwrap.dedent(piece).strip("\n") for piece in pieces) + "\n")
        return path

    return write


@pytest.fixture
def python(spawn):
    return lambda *arguments, env=None: spawn(sys.executable, *arguments, env=env)


@pytest.fixture
def launch(spawn):
    """Runs a script under `tb-debugger run`, attached to a TensorBoard."""

    def start(board, *arguments, env=None):
        return spawn(BIN / "tb-debugger", "run", "--address", board.address, *arguments, env=env)

    return start


@pytest.fixture(scope="session")
def warm_interpreters(pytestconfig):
    return WarmInterpreters(*pytestconfig.stash[_WARM_HOME])


@pytest.fixture
def warm(spawn, warm_interpreters, skip_unless_picked):
    """Run `tb-debugger ...` or a script in a process that is forked from one of `support.warm.INTERPRETERS`."""

    def start(framework, *command, env=None):
        skip_unless_picked(framework, command)
        return spawn(*command, env=env, popen=warm_interpreters.popen(framework))

    return start


@pytest.fixture
def debug(warm, script, board):
    """Runs source under `tb-debugger run`, attached to `board`."""

    def start(framework, *pieces, flags=(), arguments=()):
        return warm(framework, "tb-debugger", "run", "--address", board.address, *flags, script(*pieces), *arguments)

    return start


@pytest.fixture
def modes(warm, board):
    return Modes(warm, board)
