"""The hooks are set whichever library a script imports first. Each test needs an interpreter that has imported none."""

import json

import pytest
from support.harness import BIN

# The last update is seen only through `apply_updates`, and a layer is named only through Flax's hooks.
JOB = """
import {first}
import equinox, jax, jax.numpy as jnp, optax
from flax import linen, nnx
class OfLinen(linen.Module):
    def __call__(self, x):
        return x * 2
class OfNnx(nnx.Module):
    def __call__(self, x):
        return x * 2
gradient = jax.jit(jax.grad(lambda w: OfNnx()(OfLinen().apply(dict(), w + 1)).sum()))
w = jnp.ones(2)
w = optax.apply_updates(w, gradient(w))
w = equinox.apply_updates(w, gradient(w))
w = {updater}.apply_updates(w, gradient(w) * jnp.nan)
"""


@pytest.mark.parametrize("first", ["jax", "optax", "equinox", "flax.linen", "flax.nnx"])
def test_a_library_may_be_what_imports_jax(spawn, script, tmp_path, first):
    source = JOB.format(first=first, updater="equinox" if first == "equinox" else "optax")
    process = spawn(BIN / "tb-debugger", "check", "--report=report.json", "--save=stops", script(source))
    process.finish(3)
    assert "checked 3 updates" in process.stderr
    assert json.loads((tmp_path / "report.json").read_text())["step"] == 2
    (contents,) = (tmp_path / "stops").glob("*/contents.json")
    assert "OfLinen" in contents.read_text() and "OfNnx" in contents.read_text()
