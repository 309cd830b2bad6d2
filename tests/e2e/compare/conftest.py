import itertools
import json
from typing import NamedTuple

import pytest
from support.compared_jobs import JOBS, VARIANTS

from tb_debugger_plugin.launch.diff import diff as run_diff


class Recording(NamedTuple):
    folder: object
    program: object
    process: object


class Answer(NamedTuple):
    status: int
    text: str
    report: dict

    @property
    def where(self):
        first = self.report["first"]
        return first and (first["step"], first["phase"], first["tensor"])


@pytest.fixture
def record(warm, tmp_path):
    """Record a framework's classifier, or another `program`, with these arguments."""
    numbers = itertools.count()

    def start(framework, *arguments, program=None, steps="3", status=0):
        program = program or JOBS[framework]
        folder = tmp_path / f"run{next(numbers)}"
        process = warm(framework, "tb-debugger", "record", "--out", folder, "--steps", steps, program, *arguments)
        process.finish(status)
        return Recording(folder, program, process)

    return start


@pytest.fixture
def variant(record):
    """Record a case of `compared_variants.py`."""
    return lambda *arguments, **options: record("torch", *arguments, program=VARIANTS, **options)


@pytest.fixture(scope="session")
def _baselines():
    return {}


@pytest.fixture
def baseline(record, _baselines):
    """Like `record`, for a recording that several tests only read. Each worker makes it once."""

    def get(*arguments, **options):
        key = arguments, *options.items()
        if key not in _baselines:
            _baselines[key] = record(*arguments, **options)
        return _baselines[key]

    return get


@pytest.fixture
def diff(tmp_path, capfd):
    def compare(a, b, tolerance=None):
        path = tmp_path / "diff.json"
        path.unlink(missing_ok=True)
        capfd.readouterr()
        status = run_diff(*(str(getattr(each, "folder", each)) for each in (a, b)), tolerance, path, False, None)
        text = "".join(capfd.readouterr())
        print(text)
        return Answer(status, text, json.loads(path.read_text()) if path.exists() else {})

    return compare
