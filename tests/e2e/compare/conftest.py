import itertools
import json
from typing import NamedTuple

import pytest
from compared_jobs import JOBS, edited

from tb_debugger_plugin.launch.diff import diff as run_diff


class Recording(NamedTuple):
    folder: object
    source: str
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
def record(warm, script, tmp_path):
    """Records a framework's job with some edits, or any `source`."""
    numbers = itertools.count()

    def start(framework, *edits, source=None, steps="3", status=0, env=None):
        source = edited(source or JOBS.get(framework) or JOBS["tensorflow"], *edits)
        folder = tmp_path / f"run{next(numbers)}"
        process = warm(framework, "tb-debugger", "record", "--out", folder, "--steps", steps, script(source), env=env)
        process.finish(status)
        return Recording(folder, source, process)

    return start


@pytest.fixture(scope="session")
def _baselines():
    return {}


@pytest.fixture
def baseline(record, _baselines):
    """Gives the recording of a framework's job as it is, which each worker makes once."""
    return lambda framework: _baselines.get(framework) or _baselines.setdefault(framework, record(framework))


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
