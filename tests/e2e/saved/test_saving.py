"""Programs save their faults, and `tbdbg.load` reads what they held."""

import json
from importlib.metadata import version

import numpy as np
import pytest
from support.flavours import FLAVOURS, expected
from support.harness import PROGRAMS

import tb_debugger_plugin as tbdbg

TORCH = FLAVOURS["torch"]
LARGE = PROGRAMS / "pytorch" / "saving_large_model.py"


@pytest.mark.parametrize("name", FLAVOURS)
def test_a_saved_stop_holds_what_the_program_had(warm, tmp_path, name):
    flavour, rows = FLAVOURS[name], expected()[0]
    path = flavour.path
    warm(flavour.framework, "tb-debugger", "check", "--save=stops", "--report=report.json", path, "bad=3").finish(3)
    stop, written = tbdbg.load(tmp_path / "stops"), json.loads((tmp_path / "report.json").read_text())
    assert stop.report | {"arrays": written["arrays"]} == written and written["saved"] == str(stop.path)
    assert [each["row"] for each in written["examples"]] == [2]

    given = rows[3]["input"].copy()
    given[2, 1] = -100
    np.testing.assert_allclose(stop.batch[flavour.input], given, rtol=1e-6)
    np.testing.assert_allclose(flavour.oriented(stop.tensors[flavour.weight]), rows[3]["weight"], rtol=1e-4)
    np.testing.assert_allclose(stop.tensors["hidden"][[0, 1, 3]], rows[3]["hidden"][[0, 1, 3]], rtol=1e-4)
    assert np.isnan(stop.tensors["hidden"][2]).all() and np.isnan(stop.tensors[f"{flavour.weight}.grad"]).any()
    assert [(each["step"], each["loss"], each["learning_rate"]) for each in written["recent"]] == [
        (step, pytest.approx(rows[step]["loss"], rel=1e-4), pytest.approx(0.001)) for step in range(3)
    ]

    header, contents = (json.loads((stop.path / each).read_text()) for each in ("stop.json", "contents.json"))
    assert contents["sources"][str(path)] == path.read_text().splitlines()
    assert header["launch"]["arguments"] == ["bad=3"] and header["versions"]["numpy"] == np.__version__


def test_reading_needs_no_framework(warm, python):
    warm("torch", "tb-debugger", "check", "--save=stops", TORCH.path, "bad=1").finish(3)
    assert python(PROGRAMS / "plain" / "reading_without_frameworks.py").finish() == "sqrt -100.0 True\n"


def test_a_full_disk_loses_the_stop_and_not_the_report(warm, script, tmp_path):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    process = warm(
        "torch", "tb-debugger", "check", "--save=stops", script(limit, TORCH.statement), "bad=1", "ballast=50000"
    )
    process.finish(3)
    assert "NaN born in sqrt" in process.stderr
    assert f"cannot save the stop in {tmp_path / 'stops'}: File too large\n" in process.stderr
    assert json.loads((tmp_path / "tb-debugger-report.json").read_text())["saved"] is None
    assert not list((tmp_path / "stops").iterdir())


def test_a_large_model_is_saved_with_progress_and_without_a_second_copy(warm, tmp_path):
    peaks = {}
    for flags in ((), ("--save=stops",)):
        process = warm("torch", "tb-debugger", "check", *flags, LARGE)
        before, after = map(int, process.finish(3).split())
        peaks[flags] = (after - before) / 1024
    assert "saving the stop: 2" in process.stderr and "% of 512" in process.stderr
    one_file = 128 if version("safetensors").startswith("0.5.") else 0  # That release copies what it writes.
    assert peaks["--save=stops",] - peaks[()] < 64 + one_file  # The weights alone take 256 MiB.
    assert tbdbg.load(tmp_path / "stops").tensors["15.weight"].shape == (2048, 2048)


@pytest.mark.parametrize("folder", ["train.py", "train.py/stops", "s3://bucket/stops"])
def test_a_folder_that_cannot_be_used_is_refused_at_the_start(warm, script, folder):
    process = warm("torch", "tb-debugger", "check", "--save", folder, script("print('ran')"))
    assert process.finish(2) == "" and "argument --save" in process.stderr
