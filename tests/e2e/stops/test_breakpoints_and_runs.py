"""Breakpoints hit where they should and belong to their project, and each run is shown as what it was."""

import time

import pytest
from flavours import FLAVOURS
from support.harness import BIN, free_port

TORCH = """
import sys, torch
from torch import nn
class Net(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 1))
    def forward(self, x):
        return self.features[2:](self.features[:2](x))
def train(call, steps=3):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        call(torch.full((1, 2), float(step))).sum().backward()
        optimizer.step()
"""
COUNTER = """
import itertools, time
import numpy as np
import tb_debugger_plugin as tbdbg
for step in itertools.count():
    tbdbg.watch("counter", np.array(step))
    tbdbg.step()
    time.sleep(0.005)
"""


def test_a_tensor_takes_several_conditions_and_log_points(board, launch, script):
    launch(board, script(COUNTER))
    board.next_stop()
    for step in (2, 4):
        board.break_at("counter", condition=f"counter == {step}")
        board.break_at("counter", action="log", message=f"counter * {step}", condition="step == 1")
    assert [board.go("continue")["step"] for _ in range(2)] == [2, 4]
    assert [line["text"] for line in board.get("tab/log")["lines"]] == ["counter * 2 = 2", "counter * 4 = 4"]


def test_hits_are_counted_while_a_command_runs_past_them(board, launch, script):
    launch(board, script(COUNTER))
    board.next_stop()
    board.break_at("counter", from_hit=8)
    board.go("steps", steps=5)
    assert board.go("continue")["step"] == 7
    assert board.get("tab/readings")["by_name"]["counter"]["hits"] == 8


@pytest.mark.parametrize("name", ["torch", "tf-eager"])
def test_conditions_on_tensors_that_have_not_run_yet_work_at_once_and_after_a_restart(board, warm, script, name):
    flavour = FLAVOURS[name]
    path = script(flavour.source.replace("SGD(0.001", "Adam(0.001").replace("SGD(model", "Adam(model"))
    slot = "hidden.weight.exp_avg" if name == "torch" else "adam/hidden_kernel_momentum"
    first = warm(flavour.framework, "tb-debugger", "run", "--address", board.address, path)
    board.next_stop()
    board.break_at("", condition="loss > 0 and step == 2")
    assert board.go("continue")["tensor"] == "loss"
    board.break_at("input", condition=f"isnan(`{slot}`).any()")
    first.kill()
    board.wait_for_status("lost")
    warm(flavour.framework, "tb-debugger", "run", "--address", board.address, path)
    board.next_stop()
    board.break_at("head", condition=f"isinf(`{slot}`).any()")
    assert board.go("continue")["text"] == "Breakpoint at loss: loss > 0 and step == 2"


@pytest.mark.parametrize("call", ["model", "lambda x: model.features[2:](model.features[:2](x))"])
def test_layers_keep_their_names_in_a_slice_of_a_sequential(board, debug, call):
    debug("torch", TORCH, f"model = Net()\ntrain({call})")
    board.next_stop()
    board.break_at("features.0", "features.2")
    stops = [board.go("continue") for _ in range(6)]
    assert [(stop["step"], stop["tensor"]) for stop in stops] == [
        (s, f"features.{n}") for s in range(3) for n in (0, 2)
    ]
    assert not [name for name in board.tensors() if "Sequential" in name]


def test_a_model_rebuilt_after_an_interrupt_takes_over_the_names(board, debug):
    source = """
    def interrupt(*_):
        raise KeyboardInterrupt
    model = Net(2)
    train(model)
    model.features[2].register_forward_pre_hook(interrupt)
    try:
        train(model)
    except KeyboardInterrupt:
        sys.last_traceback = sys.exc_info()[2]  # This is how a notebook keeps the old model alive.
    model = Net(5)
    train(model)
    """
    debug("torch", TORCH, source)
    board.next_stop()
    board.break_at("features.2", condition="features.0.size == 5")
    stop = board.go("continue")
    assert (stop["tensor"], stop["step"], stop["program_step"]) == ("features.2", 3, 0)
    assert board.value("features.0.weight").shape == (5, 2) == tuple(board.tensors()["features.0.weight"]["shape"])
    assert not [name for name in board.tensors() if "@" in name or name.startswith("model")]


def test_a_second_model_that_is_built_later_does_not_take_the_first_ones_names(board, debug):
    debug("torch", TORCH, "model = Net()\ntrain(model)\nhead = nn.Linear(1, 1)\ntrain(lambda x: head(model(x)))")
    board.next_stop()
    board.go("steps", steps=4)
    assert {"head.weight", "features.0.weight"} <= board.tensors().keys()
    assert not board.history("features.0.weight")[-1]["is_older"]


@pytest.mark.parametrize("naming", ["", ", name='hidden'"], ids=["numbered", "named"])
def test_a_rebuilt_keras_model_takes_over_the_names(board, debug, naming):
    source = f"""
    import keras, numpy as np
    kept = []
    for width in (2, 5):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(width{naming})])
        model.compile("adam", "mse")
        kept.append(model.fit(np.ones((2, 2)), np.ones((2, 1)), 1, verbose=0))
    """
    debug("tensorflow", source)
    board.next_stop()
    layer = "hidden" if naming else "dense"
    board.break_at(layer)
    seen = [(board.go("continue")["program_step"], board.watch(f"{layer}/kernel.shape")) for _ in range(4)]
    assert seen == [(None, "[2, 2]"), (None, "[2, 2]"), (0, "[2, 5]"), (1, "[2, 5]")]


def test_breakpoints_stay_with_their_project(board, launch, script, tmp_path):
    for project, inherited in (("one", 0), ("two", 0), ("one", 1)):
        (tmp_path / project).mkdir(exist_ok=True)
        program = launch(board, script(COUNTER, name=f"{project}/train.py"), "--rate", "3")
        board.next_stop()
        assert len(board.get("tab/breakpoints")["breakpoints"]) == inherited
        board.break_at("counter")
        program.kill()
        board.wait_for_status("lost")
    rows = board.state()["programs"]
    assert [row["arguments"] for row in rows] == [["--rate", "3"]] * 3
    assert rows[0]["started"] < rows[1]["started"] < rows[2]["started"] < time.time()


def test_a_running_program_brings_its_breakpoints_and_watches_to_a_restarted_tensorboard(
    board, start_tensorboard, launch, script
):
    launch(board, script(COUNTER))
    board.next_stop()
    board.break_at("counter", condition="counter % 7 == 3")
    board.watch("counter % 7")
    board.go("continue")
    board.process.kill()
    again = start_tensorboard(debugger_port=board.debugger_port)
    assert again.next_stop()["tensor"] == "counter"
    assert again.get("tab/watches")["results"][0]["result"] == "3"


def test_a_job_that_is_run_again_is_another_job(board, warm, script):
    path = script("import torch\ntorch.distributed.init_process_group('gloo')\ntorch.nn.Linear(1, 1)(torch.ones(1))")
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    for run in (1, 2):
        command = "tb-debugger", "run", "--address", board.address, path
        ranks = [warm("torch", *command, env={**meeting, "RANK": rank}) for rank in "01"]
        board.wait(lambda state: [each["status"] for each in state["programs"]].count("paused") == 2)
        board.command("continue")
        for rank in ranks:
            rank.finish()
        board.wait(lambda state, run=run: [each["status"] for each in state["programs"]] == ["ended"] * 2 * run)
    jobs = [row["job"] for row in board.state()["programs"]]
    assert jobs[0] == jobs[1] != jobs[2] == jobs[3]


ENDINGS = {
    "sys.exit('fatal')": (1, "failed", "fatal"),
    "sys.exit(4)": (4, "failed", "status 4"),
    "sys.exit(0)": (0, "ended", ""),
    "1 / 0": (1, "failed", "ZeroDivisionError"),
    "try:\n    sys.exit(2)\nexcept SystemExit:\n    pass": (0, "ended", ""),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("way", ["run", "attach"])
def test_the_tab_says_how_a_program_ended(board, spawn, python, script, way, ending):
    path = script(f"import sys, tb_debugger_plugin\ntb_debugger_plugin.attach('{board.address}')", ending)
    program = spawn(BIN / "tb-debugger", "run", "--address", board.address, path) if way == "run" else python(path)
    code, status, detail = ENDINGS[ending]
    program.finish(code)
    shown = board.wait_for_program(lambda program: program["status"] != "running")
    assert shown["status"] == status and detail in shown["detail"] and bool(detail) == bool(shown["detail"])


@pytest.mark.parametrize("ending", ["sys.exit('fatal')", "1 / 0"])
def test_a_beholder_script_that_crashes_has_failed(start_tensorboard, python, script, ending):
    source = f"""
    import sys
    from tb_debugger_plugin import Beholder
    def main():
        beholder = Beholder("logs")
        input()
        {ending}
    main()
    """
    board, program = start_tensorboard(debugger_port=None), python(script(source))
    board.wait_for_status("running")
    program.tell()
    program.finish(1)
    shown = board.wait_for_program(lambda program: program["status"] != "running")
    assert shown["status"] == "failed" and ENDINGS[ending][2] in shown["detail"]
