import json
from pathlib import Path

import pytest
from support.marked_lines import marked_lines


@pytest.fixture
def flags():
    """A module overrides this to give `tb-debugger check` more flags."""
    return []


def _interpreter_for(path):
    """Return the warm interpreter that has imported what the program needs."""
    trainers = dict.fromkeys(["toy_lightning", "toy_gpt2"], "torch-trainers")
    return {"toy_keras": "keras-torch", "compiled_steps": "torch-compiled", **trainers}.get(path.stem, "torch")


@pytest.fixture
def check_fault(warm, tmp_path, flags):
    """Run a case of a PyTorch program under `tb-debugger check`, and return the report of its fault.

    If a line of the case ends in `mark`, it must be the origin. With `imports_late`, the program imports its libraries
    after the debugger has attached, as it does for a user, which takes seconds.
    """

    def run(path, case, *arguments, step, phase, op=None, cause=None, caveat=None, mark="# origin", imports_late=False):
        command = "tb-debugger", "check", *flags, "--report", "report.json", path, case, *arguments, "--check-weights"
        process = warm("torch" if imports_late else _interpreter_for(path), *command)
        output = process.finish(3)
        report = json.loads((tmp_path / "report.json").read_text())
        origin = report["origin"]
        assert (report["step"], origin["phase"]) == (step, phase)
        assert report["chain"][0] == origin
        if guilty := marked_lines(path, case, mark):
            assert Path(origin["file"]) in {file for file, _ in guilty}
            assert (Path(origin["file"]), origin["line"]) in guilty
        assert op is None or origin["op"] == op
        assert cause is None or cause in report["cause"]
        assert report["caveat"] is None if caveat is None else caveat in report["caveat"]
        assert report["weights_changed"] == (phase == "optimizer")
        assert phase == "optimizer" or "finite True" in output or "weight" in report["cause"]
        return report | {"printed": output, "text": process.stderr}

    return run


@pytest.fixture(scope="session")
def plain_outputs():
    """What each case prints without the debugger, which is the same whatever flags it is compared under."""
    return {}


@pytest.fixture
def checked_and_plain(warm, flags, plain_outputs):
    """Return what a healthy case prints under `tb-debugger check`, and without it."""

    def run(path, *case):
        checked = warm(_interpreter_for(path), "tb-debugger", "check", *flags, path, *case)
        if (path, case) not in plain_outputs:
            plain_outputs[path, case] = warm(_interpreter_for(path), path, *case).finish()
        outputs = checked.finish(), plain_outputs[path, case]
        assert "no NaN or Inf reached" in checked.stderr
        assert outputs[1]
        return outputs

    return run


@pytest.fixture
def check_no_fault(warm, tmp_path, flags):
    """Run a case that has no fault, and return its findings file. Each finding's line ends in `# origin`."""

    def run(path, case, *arguments, status=0, more_flags=()):
        command = "tb-debugger", "check", *flags, *more_flags, "--findings", "findings.json", path, case, *arguments
        process = warm(_interpreter_for(path), *command)
        output = process.finish(status)
        assert not (tmp_path / "tb-debugger-report.json").exists()
        written = json.loads((tmp_path / "findings.json").read_text())
        for finding in written["findings"]:
            assert finding["rule"] == "unused-nonfinite"
            assert (Path(finding["file"]), finding["line"]) in marked_lines(path, case, "# origin")
        assert ("no NaN or Inf reached" in process.stderr) == (not (status or written["findings"] or written["gaps"]))
        return written | {"printed": output, "text": process.stderr}

    return run
