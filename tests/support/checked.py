"""The fixture that runs a program under `tb-debugger check`."""

import json
from types import SimpleNamespace

import pytest


@pytest.fixture
def checked(warm, tmp_path):
    """Run a program under `tb-debugger check`, and return what it printed, its findings and its report.

    `findings` has the last finding of each rule, and `all_findings` has every one. A finding in the program's own file
    has the text of its line as `source`.
    """

    def run(framework, program, *arguments, flags=(), status=0, env=None):
        report = tmp_path / "report.json"
        report.unlink(missing_ok=True)
        command = "tb-debugger", "check", "--report", report, "--findings", "found.json", *flags
        process = warm(framework, *command, program, *arguments, env=env)
        printed = process.finish(status)
        found = json.loads((tmp_path / "found.json").read_text())
        lines = program.read_text().splitlines()
        for each in found["findings"]:
            each["source"] = lines[each["line"] - 1] if each["file"] == str(program) else None
        return SimpleNamespace(
            printed=printed,
            text=process.stderr,
            findings={each["rule"]: each for each in found["findings"]},
            all_findings=found["findings"],
            gaps=found["gaps"],
            report=json.loads(report.read_text()) if report.exists() else None,
        )

    return run
