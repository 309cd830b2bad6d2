import json
from pathlib import Path

import pytest

# Each case is a function, so that one process can run many of them, each in a checked block of its own.
CASES = """
import json, runpy, sys
cases, results = runpy.run_path(sys.argv[1]), {}
for name in sys.argv[2:]:
    results[name] = cases["outcome"](cases[name])
print(json.dumps(results))
"""


@pytest.fixture
def run_cases(warm, script):
    """Gives what the module's `outcome` makes of each named function in it."""

    def run(module, *names, env=None):
        process = warm("jax", script(CASES), Path(__file__).parents[1] / "programs" / "jax" / module, *names, env=env)
        return process.result()

    return run


@pytest.fixture
def check_jax(warm, script, tmp_path):
    """Runs `tb-debugger check` on source, and gives the process with its findings and gaps."""

    def run(*pieces, flags=(), status=0, env=None):
        command = "tb-debugger", "check", "--findings=findings.json", "--report=report.json", *flags, script(*pieces)
        process = warm("jax", *command, env=env)
        process.finish(status)
        process.found = json.loads((tmp_path / "findings.json").read_text())
        process.report = json.loads((tmp_path / "report.json").read_text()) if status == 3 else None
        return process

    return run
