import json
from pathlib import Path

import pytest

# Whatever way the script ends, say whether the weights in `weights()` are still finite.
WRAPPER = """
import runpy, sys
import numpy as np
found = {}
try:
    runpy.run_path(sys.argv[1], {"found": found}, "__main__")
finally:
    print("finite", all(np.isfinite(np.asarray(each.tolist() if hasattr(each, "tolist") else each.numpy())).all()
                        for each in found["weights"]()))
"""


@pytest.fixture
def flags():
    """A module overrides this to give `tb-debugger check` more flags."""
    return []


@pytest.fixture
def check(warm, script, tmp_path, flags):
    """Runs `tb-debugger check` on a script. The guilty line ends in `# origin`."""

    def run(framework, *pieces, step, phase, op=None, cause=None, caveat=None):
        path = script(*pieces)
        process = warm(framework, "tb-debugger", "check", *flags, "--report", "report.json", script(WRAPPER), path)
        output = process.finish(3)
        report = json.loads((tmp_path / "report.json").read_text())
        origin = report["origin"]
        assert (report["step"], origin["phase"]) == (step, phase)
        assert report["chain"][0] == origin
        report["printed"], report["text"] = output, process.stderr
        if "# origin" in path.read_text():
            assert Path(origin["file"]) == path
            assert path.read_text().splitlines()[origin["line"] - 1].endswith("# origin")
        assert op is None or origin["op"] == op
        assert cause is None or cause in report["cause"]
        assert report["caveat"] is None if caveat is None else caveat in report["caveat"]
        assert report["weights_changed"] == (phase == "optimizer")
        assert phase == "optimizer" or "finite True" in output or "weight" in report["cause"]
        return report

    return run


@pytest.fixture
def check_healthy(warm, script, flags):
    """Gives what the script prints under `tb-debugger check` and without it."""

    def run(framework, *pieces):
        path = script("found = {}", *pieces)
        checked, plain = warm(framework, "tb-debugger", "check", *flags, path), warm(framework, path)
        outputs = checked.finish(), plain.finish()
        assert "no NaN or Inf reached" in checked.stderr
        assert outputs[1]
        return outputs

    return run


@pytest.fixture
def check_quietly(warm, script, tmp_path, flags):
    """Runs a script that has no fault, and gives its findings file. Each finding's line ends in `# origin`."""

    def run(framework, *pieces, status=0, more_flags=()):
        path = script("found = {}", *pieces)
        process = warm(framework, "tb-debugger", "check", *flags, *more_flags, "--findings", "findings.json", path)
        output = process.finish(status)
        assert not (tmp_path / "tb-debugger-report.json").exists()
        written = json.loads((tmp_path / "findings.json").read_text())
        for finding in written["findings"]:
            assert (finding["rule"], Path(finding["file"])) == ("unused-nonfinite", path)
            assert path.read_text().splitlines()[finding["line"] - 1].endswith("# origin")
        assert ("no NaN or Inf reached" in process.stderr) == (not (status or written["findings"] or written["gaps"]))
        return written | {"printed": output, "text": process.stderr}

    return run
