"""Stops that a release has saved open in every later one.

Each fixture is what `tb-debugger check --save` wrote, with neutral paths and host, and without library sources.
Both jobs have a finite loss and an infinite gradient at step 3, in example 13. They must never be written again.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import tb_debugger_plugin as tbdbg

FIXTURES = Path(__file__).parents[2] / "fixtures"
INPUTS = {
    "format1-torch": np.arange(16).reshape(1, 1, 4, 4) * np.arange(-1, 3).reshape(4, 1, 1, 1) / 100,
    "format1-keras": np.arange(48, 64).reshape(4, 4) % 17,
}
LOSSES = {
    "format1-torch": ("torch", "loss_of(batch['loaded.0'], batch['loaded.1']).item()", "optimizer"),
    "format1-keras": ("tensorflow", "model.train_on_batch(batch['input'], batch['labels'])", "model.optimizer"),
}


@pytest.mark.parametrize("name", INPUTS)
def test_it_loads_whole(name):
    stop = tbdbg.load(FIXTURES / name)
    report = stop.report
    assert (report["step"], report["origin"]["op"].lower(), report["origin"]["phase"]) == (3, "sqrt", "backward")
    assert report["examples"] == [{"row": 1, "index": 13, "part": 0}] and len(report["recent"]) == 3
    np.testing.assert_allclose(stop.batch["input"], INPUTS[name], rtol=1e-6)
    listed = json.loads((stop.path / "contents.json").read_text())["tensors"]
    assert {key: list(each.shape) for key, each in stop.tensors.items()} == {
        each["name"]: each["shape"] for each in listed
    }


def test_they_open_in_the_tab(start_tensorboard):
    board = start_tensorboard(logdir=FIXTURES, debugger_port=None)
    for path, row in board.saved_stops(len(INPUTS)).items():
        board.program = row["id"]
        stop = board.state()["program"]["stop"]
        assert "sqrt(" in board.source_line(stop["stack"])
        assert board.post("example", stop=stop["id"], position=0)["slicing"] == "[1]"
        np.testing.assert_allclose(board.value("input"), INPUTS[path.name], rtol=1e-6)
        wanted = np.var(INPUTS[path.name], ddof="torch" in path.name)
        np.testing.assert_allclose(float(board.watch("input.var()")), wanted, rtol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_it_restores_the_failing_loss(warm, script, name):
    (framework, loss, optimizer), stop = LOSSES[name], tbdbg.load(FIXTURES / name)
    (source,) = json.loads((stop.path / "contents.json").read_text())["sources"].values()
    program = f"""
    import tb_debugger_plugin as tbdbg
    batch = tbdbg.load({str(stop.path)!r}).restore(model, {optimizer})
    print(float({loss}))
    """
    build = "\n".join(source).partition("if __name__")[0]
    assert warm(framework, script(build, program)).result() == pytest.approx(float(stop.tensors["loss"]), rel=1e-4)
