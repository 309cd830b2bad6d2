"""One planted NaN in each framework, under the real command.

The processes are fresh, so the framework is imported after the debugger has attached, as it is for a user.
"""

import json
from pathlib import Path

import pytest
from support.flavours import FLAVOURS
from support.harness import BIN


@pytest.mark.parametrize(
    "flavour", ["torch", "tf-eager", "keras-fit", "linen"], ids=["torch", "tensorflow", "keras", "jax"]
)
def test_a_planted_nan_is_named_at_its_line(flavour, spawn, tmp_path):
    command = BIN / "tb-debugger", "check", "--report=report.json", FLAVOURS[flavour].path, "bad=2"
    process = spawn(*command, env={"KERAS_BACKEND": "tensorflow"})
    process.finish(3)
    report = json.loads((tmp_path / "report.json").read_text())
    origin = report["origin"]
    file = Path(origin["file"])
    assert (report["step"], origin["phase"], origin["op"].lower()) == (2, "forward", "sqrt")
    assert file.read_text().splitlines()[origin["line"] - 1].endswith("# root")
    assert f"{file.name}:{origin['line']}" in process.stderr
