"""Runs a script under `tb-debugger check --strict` many times in one process: `checking_each.py SCRIPT ARGUMENTS...`.

Each of the ARGUMENTS has those of one run. It prints each run's status, output, findings and report.
"""

import contextlib
import gc
import io
import json
import sys
from pathlib import Path

import keras  # noqa: F401

from tb_debugger_plugin import cli
from tb_debugger_plugin.launch import script as launched
from tb_debugger_plugin.launch.attachment import Attachment

launched._wait_for_threads = lambda: None  # After that, Python starts no more pools of threads.


def checked(script, arguments):
    report, findings = Path("report.json"), Path("findings.json")
    report.unlink(missing_ok=True)
    sys.argv = ["tb-debugger", "check", "--strict", f"--report={report}", f"--findings={findings}", script]
    sys.argv += arguments.split()
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()) as text:
        status = cli.main()
    if Attachment.current:
        Attachment.current.detach()
    print(text.getvalue(), file=sys.stderr)
    result = {"status": status, "printed": printed.getvalue(), "text": text.getvalue()}
    return result | json.loads(findings.read_text()) | {"report": report.exists() and json.loads(report.read_text())}


def main(script, *runs):
    results, own = {}, sys.modules["__main__"]
    for arguments in runs:
        gc.freeze()  # An attachment then finds neither the framework's own objects nor an earlier run's.
        results[arguments] = checked(script, arguments)
        sys.modules["__main__"] = own
    print(json.dumps(results))


main(*sys.argv[1:])
