"""Breakpoints hit where they should and belong to their project, and each run is shown as what it was."""

import time

import pytest
from support.flavours import FLAVOURS
from support.harness import BIN, PROGRAMS, free_port

TORCH = PROGRAMS / "pytorch" / "layer_names.py"
COUNTER = PROGRAMS / "plain" / "counter.py"


def test_a_tensor_takes_several_conditions_and_log_points(board, launch):
    launch(board, COUNTER)
    board.next_stop()
    for step in (2, 4):
        board.break_at("counter", condition=f"counter == {step}")
        board.break_at("counter", action="log", message=f"counter * {step}", condition="step == 1")
    assert [board.go("continue")["step"] for _ in range(2)] == [2, 4]
    assert [line["text"] for line in board.get("tab/log")["lines"]] == ["counter * 2 = 2", "counter * 4 = 4"]


def test_hits_are_counted_while_a_command_runs_past_them(board, launch):
    launch(board, COUNTER)
    board.next_stop()
    board.break_at("counter", from_hit=8)
    board.go("steps", steps=5)
    assert board.go("continue")["step"] == 7
    assert board.get("tab/readings")["by_name"]["counter"]["hits"] == 8


@pytest.mark.parametrize("name", ["torch", "tf-eager"])
def test_conditions_on_tensors_that_have_not_run_yet_work_at_once_and_after_a_restart(board, warm, name):
    flavour = FLAVOURS[name]
    command = "tb-debugger", "run", "--address", board.address, flavour.path, "optimizer=Adam"
    slot = "hidden.weight.exp_avg" if name == "torch" else "adam/hidden_kernel_momentum"
    first = warm(flavour.framework, *command)
    board.next_stop()
    board.break_at("", condition="loss > 0 and step == 2")
    assert board.go("continue")["tensor"] == "loss"
    board.break_at("input", condition=f"isnan(`{slot}`).any()")
    first.kill()
    board.wait_for_status("lost")
    warm(flavour.framework, *command)
    board.next_stop()
    board.break_at("head", condition=f"isinf(`{slot}`).any()")
    assert board.go("continue")["text"] == "Breakpoint at loss: loss > 0 and step == 2"


@pytest.mark.parametrize("case", ["slices_inside_the_model", "slices_outside_the_model"])
def test_layers_keep_their_names_in_a_slice_of_a_sequential(board, debug, case):
    debug("torch", TORCH, arguments=[case])
    board.next_stop()
    board.break_at("features.0", "features.2")
    stops = [board.go("continue") for _ in range(6)]
    assert [(stop["step"], stop["tensor"]) for stop in stops] == [
        (s, f"features.{n}") for s in range(3) for n in (0, 2)
    ]
    assert not [name for name in board.tensors() if "Sequential" in name]


def test_a_model_rebuilt_after_an_interrupt_takes_over_the_names(board, debug):
    debug("torch", TORCH, arguments=["rebuilt_after_interrupt"])
    board.next_stop()
    board.break_at("features.2", condition="features.0.size == 5")
    stop = board.go("continue")
    assert (stop["tensor"], stop["step"], stop["program_step"]) == ("features.2", 3, 0)
    assert board.value("features.0.weight").shape == (5, 2) == tuple(board.tensors()["features.0.weight"]["shape"])
    assert not [name for name in board.tensors() if "@" in name or name.startswith("model")]


def test_a_second_model_that_is_built_later_does_not_take_the_first_ones_names(board, debug):
    debug("torch", TORCH, arguments=["second_model"])
    board.next_stop()
    board.go("steps", steps=4)
    assert {"head.weight", "features.0.weight"} <= board.tensors().keys()
    assert not board.history("features.0.weight")[-1]["is_older"]


@pytest.mark.parametrize("naming", [[], ["hidden"]], ids=["numbered", "named"])
def test_a_rebuilt_keras_model_takes_over_the_names(board, debug, naming):
    debug("tensorflow", PROGRAMS / "keras" / "rebuilt_model.py", arguments=naming)
    board.next_stop()
    layer = "hidden" if naming else "dense"
    board.break_at(layer)
    seen = [(board.go("continue")["program_step"], board.watch(f"{layer}/kernel.shape")) for _ in range(4)]
    assert seen == [(None, "[2, 2]"), (None, "[2, 2]"), (0, "[2, 5]"), (1, "[2, 5]")]


def test_breakpoints_stay_with_their_project(board, launch, script, tmp_path):
    for project, inherited in (("one", 0), ("two", 0), ("one", 1)):
        (tmp_path / project).mkdir(exist_ok=True)
        program = launch(board, script(COUNTER.read_text(), name=f"{project}/train.py"), "--rate", "3")
        board.next_stop()
        assert len(board.get("tab/breakpoints")["breakpoints"]) == inherited
        board.break_at("counter")
        program.kill()
        board.wait_for_status("lost")
    rows = board.state()["programs"]
    assert [row["arguments"] for row in rows] == [["--rate", "3"]] * 3
    assert rows[0]["started"] < rows[1]["started"] < rows[2]["started"] < time.time()


def test_a_running_program_brings_its_breakpoints_and_watches_to_a_restarted_tensorboard(
    board, start_tensorboard, launch
):
    launch(board, COUNTER)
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
    "exit=fatal": (1, "failed", "fatal"),
    "exit=4": (4, "failed", "status 4"),
    "exit=0": (0, "ended", ""),
    "raise": (1, "failed", "ZeroDivisionError"),
    "caught_exit": (0, "ended", ""),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("way", ["run", "attach"])
def test_the_tab_says_how_a_program_ended(board, spawn, python, way, ending):
    command = PROGRAMS / "plain" / "endings.py", ending, board.address
    program = (
        spawn(BIN / "tb-debugger", "run", "--address", board.address, *command) if way == "run" else python(*command)
    )
    code, status, detail = ENDINGS[ending]
    program.finish(code)
    shown = board.wait_for_program(lambda program: program["status"] != "running")
    assert shown["status"] == status and detail in shown["detail"] and bool(detail) == bool(shown["detail"])


@pytest.mark.parametrize(("ending", "detail"), [("exit", "fatal"), ("raise", "ZeroDivisionError")])
def test_a_beholder_script_that_crashes_has_failed(start_tensorboard, python, ending, detail):
    board, program = start_tensorboard(debugger_port=None), python(PROGRAMS / "plain" / "beholder_crash.py", ending)
    board.wait_for_status("running")
    program.tell()
    program.finish(1)
    shown = board.wait_for_program(lambda program: program["status"] != "running")
    assert shown["status"] == "failed" and detail in shown["detail"]
