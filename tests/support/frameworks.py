"""The options `--framework` and `--without-framework`, which pick tests without any marker.

A test is of the frameworks that its id names. If that leaves it open, the process that the test starts decides, by
the warm interpreter that it is forked from and the folder of `tests/programs` that it runs from. Such a test is
skipped at that point, since nothing can deselect it any more. So is a test that names NNX, where that
cannot be imported.
"""

import re
from importlib.metadata import version
from pathlib import Path

import pytest

from .harness import PROGRAMS, ROOT

_NAMES = {
    "torch": {"torch", "pytorch"},
    "tensorflow": {"tensorflow", "tf"},
    "keras": {"keras"},
    "jax": {"jax", "linen", "nnx"},
}


def pytest_addoption(parser):
    options = {"action": "append", "choices": list(_NAMES), "default": []}
    parser.addoption("--framework", help="run only the tests of this framework; may be repeated", **options)
    parser.addoption("--without-framework", help="leave out the tests of this framework; may be repeated", **options)


def _words(text):
    return set(re.split("[^a-z]+", text.lower()))


def _named_in(text):
    return {framework for framework, names in _NAMES.items() if names & _words(text)}


def _choice(config):
    """Return the frameworks that were picked, and those that were left out."""
    return set(config.getoption("framework")), set(config.getoption("without_framework"))


def pytest_ignore_collect(collection_path, config):
    """Leave out the files of a framework that is left out, since they may import it."""
    _, left_out = _choice(config)
    is_ours = collection_path.is_relative_to(ROOT)
    return True if is_ours and left_out & _named_in(str(collection_path.relative_to(ROOT))) else None


def _may_run(item):
    picked, left_out = _choice(item.config)
    named = _named_in(item.nodeid)
    if named & left_out:
        return False
    if not picked or named & picked:
        return True
    is_open = named <= {"keras"}  # Keras runs on any of the others.
    return is_open and "warm" in item.fixturenames


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _may_run(item)])
    items[:] = filter(_may_run, items)


@pytest.fixture
def skip_unless_picked(request, warm_interpreters):
    """Skip the test, given an interpreter's name and a command, if they show that it is of another framework."""
    picked, left_out = _choice(request.config)
    known = _named_in(request.node.nodeid)

    def skip(interpreter, command):
        programs = [each for each in command if isinstance(each, Path) and each.is_relative_to(PROGRAMS)]
        known.update(_named_in(interpreter), *(_named_in(each.parent.name) for each in programs))
        if known & left_out or (picked and not known & picked):
            pytest.skip("it is a test of another framework")
        names = " ".join([request.node.name, *(each.name for each in programs)])
        if "nnx" in _words(names) and (error := warm_interpreters.failed_imports("jax").get("flax.nnx")):
            pytest.skip(f"flax.nnx cannot be imported: {error}")

    return skip


def skip_without_torchscript():
    if tuple(map(int, version("torch").split(".")[:2])) >= (2, 16):
        pytest.skip("this PyTorch has neither torch.jit.script nor torch.jit.trace")
