"""Proving an adapter on a release that it was never tested with, before it touches the program.

Each of the other modules here is a tiny training script. Its third step makes a NaN at the line that ends in
`# origin`, and it fails unless that update is skipped. It runs in a process of its own, because merely computing
starts a framework's runtime, after which the program could no longer configure that.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...agent.console import warn

_IS_PROVING = "_TB_DEBUGGER_PROVING"
_ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
_MAIN = "import sys; from tb_debugger_plugin.cli import main; sys.exit(main())"
_PATIENCE_SECONDS = 300
_BAD_STEP = 2
_FOUND_FAULT = 3


def failure(package: str, title: str, modules: Sequence[str]) -> str:
    """Return how this package's adapter fails on these modules, the backend last, or nothing if it does not.

    The answer is remembered, unless the proof could not be run to its end.
    """
    if _IS_PROVING in os.environ:
        return ""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tb-debugger", "proofs")
    answer = cache / f"{package}-{_fingerprint(modules)}.json"
    with suppress(OSError, ValueError):
        return str(json.loads(answer.read_bytes()))
    try:
        found = _prove(Path(__file__).with_name(f"on_{package}.py"), modules[-1])
    except (OSError, subprocess.SubprocessError) as error:
        return f"the trial did not finish ({type(error).__name__})"
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        answer.write_text(json.dumps(found))
    if not found:
        warn(f"{title} is newer than any release that the debugger was tested with, and has passed its trial.")
    return found


def _fingerprint(modules: Sequence[str]) -> str:
    """Name all that the answer depends on: Python, the installed frameworks and the adapters' code."""
    frameworks = [sys.modules[each] for each in modules]
    files = [*(Path(each.__file__ or "") for each in frameworks), *sorted(Path(__file__).parents[1].rglob("*.py"))]
    facts = sys.version, [each.__version__ for each in frameworks], [(each, each.stat().st_mtime_ns) for each in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _prove(program: Path, backend: str) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith("TB_DEBUGGER")}
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    env |= {**_ON_THE_CPU, _IS_PROVING: "1", "KERAS_BACKEND": backend, "PYTHONPATH": paths}
    with tempfile.TemporaryDirectory() as folder:
        script, report = shutil.copy(program, folder), Path(folder, "report.json")  # Here it counts as a user's code.
        command = sys.executable, "-c", _MAIN, "check", "--on-fault=skip", f"--report={report}", script
        ended = subprocess.run(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_SECONDS
        )
        if ended.returncode in (-2, -9, -15):  # It was interrupted or killed, which says nothing of the adapter.
            ended.check_returncode()
        found = json.loads(report.read_bytes()) if report.exists() else None
    if b"debugger failed" in ended.stderr or b"left alone" in ended.stderr:
        return "it failed on a planted NaN"
    if found is None:
        return "it missed a planted NaN"
    origin = next(number for number, line in enumerate(program.read_text().splitlines(), 1) if "# origin" in line)
    if (found["step"], found["origin"]["line"], found["caveat"]) != (_BAD_STEP, origin, None):
        return "it named the wrong place for a planted NaN"
    return "" if ended.returncode == _FOUND_FAULT else "it did not skip the update of a planted NaN"
