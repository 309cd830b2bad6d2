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
def check(warm, script, tmp_path):
    """Runs `tb-debugger check` on a script. The guilty line ends in `# origin`."""

    def run(framework, *pieces, step, phase, op=None, cause=None, caveat=None):
        path = script(*pieces)
        process = warm(framework, "tb-debugger", "check", "--report", "report.json", script(WRAPPER), path)
        output = process.finish(3)
        report = json.loads((tmp_path / "report.json").read_text())
        origin = report["origin"]
        assert (report["step"], origin["phase"]) == (step, phase)
        assert report["chain"][0] == origin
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
def check_healthy(warm, script):
    """Gives what the script prints under `tb-debugger check` and without it."""

    def run(framework, *pieces):
        path = script("found = {}", *pieces)
        checked, plain = warm(framework, "tb-debugger", "check", path), warm(framework, path)
        outputs = checked.finish(), plain.finish()
        assert "no NaN or Inf reached" in checked.stderr
        assert outputs[1]
        return outputs

    return run
