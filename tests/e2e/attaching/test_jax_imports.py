"""The hooks are set whichever library a script imports first. Each test needs an interpreter that has imported none."""

import json

import pytest
from support.harness import BIN, PROGRAMS

JOB = PROGRAMS / "jax" / "first_import.py"


@pytest.mark.parametrize("first", ["jax", "optax", "equinox", "flax.linen", "flax.nnx"])
def test_a_library_may_be_what_imports_jax(spawn, warm_interpreters, tmp_path, first):
    process = spawn(BIN / "tb-debugger", "check", "--report=report.json", "--save=stops", JOB, first)
    process.finish(3)
    assert "checked 3 updates" in process.stderr
    assert json.loads((tmp_path / "report.json").read_text())["step"] == 2
    (contents,) = (tmp_path / "stops").glob("*/contents.json")
    ops = {each["op"] for each in json.loads(contents.read_text())["catalog"]}
    assert "OfLinen" in ops and ("OfNnx" in ops) != ("flax.nnx" in warm_interpreters.failed_imports("jax"))
