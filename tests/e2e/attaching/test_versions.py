"""A framework that the debugger does not understand is named once, left alone, and counted as a gap."""

import json
import shutil

import pytest
from support.flavours import FLAVOURS
from support.harness import BIN, PROGRAMS, free_port

SCALED = PROGRAMS / "keras" / "versions_loss_scaler.py"
TF_KERAS = PROGRAMS / "tensorflow" / "versions_tf_keras.py"
UNKNOWN_SCALER = PROGRAMS / "tensorflow" / "versions_unknown_scaler.py"
DISGUISED = PROGRAMS / "plain" / "versions_disguised.py"


def own_lines(process, text):
    return [line for line in process.stderr.splitlines() if line.startswith("tb-debugger: ") and text in line]


def assert_is_one_gap(process, tmp_path, found, needed):
    (line,) = own_lines(process, found)
    assert needed in line and "not checked in full" in process.stderr and "Traceback" not in process.stderr
    assert json.loads((tmp_path / "findings.json").read_text())["gaps"] == [line.removeprefix("tb-debugger: ")]


CHECK = "tb-debugger", "check", "--strict", "--findings=findings.json"


@pytest.mark.parametrize(
    ("versions", "found", "needed"),
    [
        ({"torch": "2.6.0+cu124"}, "PyTorch 2.6.0+cu124", "PyTorch 2.7 or later"),
        ({"torch": "1.13.1"}, "PyTorch 1.13.1", "PyTorch 2.7 or later"),
        ({"tensorflow": "2.9.0-dev20220101"}, "TensorFlow 2.9.0-dev20220101", "TensorFlow 2.19 or later"),
        ({"tensorflow": "2.15.0", "keras": "2.15.0"}, "TensorFlow 2.15.0", "TensorFlow 2.19 or later"),
        ({"keras": "2.15.0"}, "Keras 2.15.0", "Keras 3.10 or later"),
    ],
)
def test_an_old_framework_is_never_touched(spawn, script, tmp_path, versions, found, needed):
    for module, version in versions.items():  # These have nothing else, so any use of them would raise.
        script(f"__version__ = {version!r}", name=f"{module}.py")
    calls = "import tb_debugger_plugin as t\nt.watch('x', [1.0]), t.step(), t.breakpoint()\nprint(t.describe([1.0]))"
    process = spawn(BIN / CHECK[0], *CHECK[1:], script(f"import {', '.join(versions)}", calls))
    assert process.finish(4).startswith("float64")
    assert_is_one_gap(process, tmp_path, found, needed)
    assert len(own_lines(process, "too old")) == 1


@pytest.mark.parametrize(
    ("framework", "version", "flavour"),
    [
        ("torch", "2.7.0a0+git1234abc", "torch"),
        ("torch", "2.13.0+cpu", "torch"),
        ("tensorflow", "2.20.0-dev1", "keras-fit"),
    ],
)
def test_local_and_nightly_builds_are_checked(warm, framework, version, flavour):
    warm(framework, DISGUISED, framework, version, "check", FLAVOURS[flavour].path, "bad=1").finish(3)


@pytest.mark.parametrize(("framework", "flavour"), [("torch", "torch"), ("tensorflow", "keras-fit"), ("jax", "linen")])
def test_a_newer_release_is_proved_once_and_then_checked(warm, tmp_path, framework, flavour):
    command = DISGUISED, framework, "99.0.0", "check", FLAVOURS[flavour].path, "bad=1"
    first = warm(framework, *command, env={"XDG_CACHE_HOME": str(tmp_path)})
    first.finish(3)
    assert own_lines(first, "99.0.0") and all("has passed its trial" in each for each in own_lines(first, "99.0.0"))
    again = warm(framework, *command, env={"XDG_CACHE_HOME": str(tmp_path)})
    again.finish(3)
    assert not own_lines(again, "99.0.0")


def test_a_newer_torch_that_fails_its_proof_is_left_alone_from_then_on(warm, script, tmp_path):
    """Only the proof's own process meets this release's change, which no private name gives away."""
    change = script("import torch; torch.optim.Adam.step = lambda self: None; torch.optim.Adam.step.hooked = True")
    shutil.move(change, tmp_path / "sitecustomize.py")
    program = script("import torch; print(torch.nn.Module.__call__ is torch.nn.Module._wrapped_call_impl)")
    for _ in range(2):
        process = warm(
            "torch", DISGUISED, "torch", "99.0.0", *CHECK[1:], program, env={"XDG_CACHE_HOME": str(tmp_path)}
        )
        assert process.finish(4) == "True\n"
        assert_is_one_gap(process, tmp_path, "PyTorch 99.0.0 is newer", "a planted NaN")
        (tmp_path / "sitecustomize.py").unlink(missing_ok=True)


def test_a_torch_that_has_moved_a_private_name_is_left_alone(warm, script, tmp_path):
    program = script(
        "import torch, tb_debugger_plugin as t; t.watch('x', torch.ones(1)); print(t.describe(torch.ones(1)))"
    )
    process = warm("torch", DISGUISED, "torch", "moved", *CHECK[1:], program)
    assert process.finish(4).startswith("float32")
    assert_is_one_gap(process, tmp_path, "has moved", "_has_storage")


def test_detaching_leaves_nothing_in_torch(warm):
    assert (
        warm("torch-compiled", PROGRAMS / "pytorch" / "after_detaching.py", f"127.0.0.1:{free_port()}").finish()
        == "[]\n"
    )


def test_a_jax_that_cannot_be_hooked_is_a_gap_only_once_it_trains(warm, script, tmp_path):
    old, moved = (DISGUISED, "jax", "0.4.30"), (DISGUISED, "jax", "moved")
    idle = warm("jax", *old, *CHECK[1:], script("import jax; print(jax.numpy.ones(2).sum())"))
    assert idle.finish(4) == "2.0\n" and not own_lines(idle, "JAX 0.4")
    for launcher, found, needed in ((old, "JAX 0.4.30", "JAX 0.10 or later"), (moved, "has moved", "vjp")):
        process = warm("jax", *launcher, *CHECK[1:], script("import jax; jax.grad(abs); print(jax.jit(abs)(-1))"))
        assert process.finish(4) == "1\n"
        assert_is_one_gap(process, tmp_path, found, needed)


@pytest.mark.parametrize("framework", ["tensorflow", "keras-torch"])
def test_under_an_old_keras_its_backend_is_left_alone_so_that_a_routine_overflow_stops_nothing(
    warm, tmp_path, framework
):
    process = warm(framework, DISGUISED, "keras", "3.9.2", *CHECK[1:], SCALED)
    assert process.finish(4) == "True\n"
    assert_is_one_gap(process, tmp_path, "Keras 3.9.2", "Keras 3.10 or later")


@pytest.mark.parametrize("use", ["layers.Layer", "optimizers.Optimizer", "optimizers.legacy.Optimizer"])
def test_once_tf_keras_is_used_a_routine_overflow_stops_nothing(warm, script, tmp_path, use):
    script(TF_KERAS.read_text(), name="tf_keras.py")
    process = warm("tensorflow", *CHECK, script(UNKNOWN_SCALER.read_text()), use)
    assert process.finish(4) == "3.0\n"
    assert_is_one_gap(process, tmp_path, "tf_keras 2.19.0", "Keras 3.10 or later")


def test_a_keras_3_program_that_merely_imports_tf_keras_is_checked(warm, script):
    script(TF_KERAS.read_text(), name="tf_keras.py")
    path = script("import tf_keras", FLAVOURS["keras-fit"].statement)
    warm("tensorflow", *CHECK, path).finish(0)
    warm("tensorflow", *CHECK, path, "bad=1").finish(3)


def test_the_tab_says_so_even_of_a_model_that_was_built_before_attaching(board, warm, script):
    script(TF_KERAS.read_text(), name="tf_keras.py")
    process = warm("tensorflow", script(UNKNOWN_SCALER.read_text()), "layers.Layer", board.address)
    assert process.finish() == "3.0\n"
    (notice,) = board.wait_for_status("ended")["notices"]
    assert own_lines(process, "tf_keras 2.19.0") == [f"tb-debugger: {notice}"]
