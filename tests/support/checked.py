import json
from types import SimpleNamespace

import pytest


@pytest.fixture
def checked(warm, script, tmp_path):
    """Runs source under `tb-debugger check`, and gives what it printed, its findings and its report."""

    def run(framework, *pieces, flags=(), status=0):
        path, report = script(*pieces), tmp_path / "report.json"
        report.unlink(missing_ok=True)
        process = warm(framework, "tb-debugger", "check", "--report", report, "--findings", "found.json", *flags, path)
        printed, found = process.finish(status), json.loads((tmp_path / "found.json").read_text())
        lines = path.read_text().splitlines()
        for each in found["findings"]:
            each["source"] = lines[each["line"] - 1] if each["file"] == str(path) else None
        return SimpleNamespace(
            path=path,
            printed=printed,
            text=process.stderr,
            findings={each["rule"]: each for each in found["findings"]},
            gaps=found["gaps"],
            report=json.loads(report.read_text()) if report.exists() else None,
        )

    return run
