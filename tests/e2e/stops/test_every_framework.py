"""One suite for every way of training, through a real TensorBoard."""

import json
import signal

import numpy as np
import pytest
from support.flavours import FLAVOURS, RATE, expected
from support.harness import Refused

from tb_debugger_plugin.tensors.packing import Packed, unpack

STEPS, FINAL_WEIGHT = expected()


def assert_close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-5)


@pytest.fixture(params=FLAVOURS)
def flavour(request):
    return FLAVOURS[request.param]


@pytest.fixture
def start(debug, board, flavour):
    def paused(*arguments):
        program = debug(flavour.framework, flavour.path, arguments=arguments)
        stop = board.next_stop()
        assert (stop["reason"], stop["step"]) == ("step_start", 0)
        return program

    return paused


def assert_untouched(program):
    result = program.result()
    assert_close(result["losses"], [step["loss"] for step in STEPS])
    assert_close(result["weight"], FINAL_WEIGHT)
    assert "debugger failed" not in program.stderr


def test_breakpoints_stop_in_order_with_numpys_values_and_change_nothing(board, start, flavour):
    program = start()
    assert {"input", "root", "hidden", "head", flavour.weight, "optimizer.before_step"} <= board.tensors().keys()
    names = {"weight": flavour.weight, "weight.grad": f"{flavour.weight}.grad"}
    order = ["weight", "input", "hidden", "loss", "hidden.grad", "weight.grad"]
    board.break_at(*(names.get(each, each) for each in order))
    for step in (0, 1):
        for each in order:
            stop = board.go("continue")
            assert (stop["tensor"], stop["step"]) == (names.get(each, each), step)
            value = board.value(stop["tensor"])
            assert_close(flavour.oriented(value) if each in names else value, STEPS[step][each])
    assert_close(board.value("root"), STEPS[1]["root"])
    rows = board.tensors()
    assert "root" in rows["hidden"]["inputs"] and "hidden" in rows["head"]["inputs"]
    assert (rows["hidden"]["dtype"], rows["hidden"]["shape"]) == ("float32", [4, 5])
    assert [name for name in rows if name in ("head", "root", "hidden")] == ["root", "hidden", "head"]
    stack = board.get("tab/details", tensor="hidden")["stack"]
    assert board.source_line(stack).endswith("# hidden")
    frame = [each for each in stack if not each["library"]][-1]
    assert "hidden" in board.get("tab/source", file=frame["file"])["tensors_by_line"][str(frame["line"])]
    board.clear_breakpoints()
    board.command("continue")
    assert_untouched(program)
    assert board.wait_for_status("ended")["step"] == 6


def test_run_control_goes_exactly_as_far_as_asked(board, start, flavour):
    program = start()
    assert board.go("next_step")["step"] == 1
    assert_close(board.value("hidden"), STEPS[0]["hidden"])
    stop = board.go("examine")
    assert (stop["reason"], stop["step"], board.get("tab/health")["checklist"]["step"]) == ("examined", 1, 1)
    assert_close(flavour.oriented(board.value(flavour.weight)), STEPS[1]["weight"])
    assert_close(board.value("hidden"), STEPS[1]["hidden"])
    assert board.go("steps", steps=2)["step"] == 3
    stop = board.go("to_tensor", tensors=["head"])
    assert (stop["reason"], stop["step"], stop["tensor"]) == ("reached", 3, "head")
    threshold = STEPS[4]["input"].mean() + 1e-3
    stop = board.go("until", tensors=["input"], condition={"measure": "mean", "above": False, "threshold": threshold})
    assert (stop["reason"], stop["step"]) == ("condition", 4)
    board.command("detach")
    assert_untouched(program)
    board.wait_for_status("detached")


def test_conditions_hit_counts_and_log_points_are_evaluated_in_the_program(board, start, flavour):
    program = start()
    board.break_at("", condition=f"step > 0 and abs({flavour.weight} - prev({flavour.weight})).max() > 0", from_hit=3)
    board.break_at("hidden", action="log", message="hidden[0].std() - hidden[0, 0] + 0 * root.sum()")
    board.break_at("loss", action="watch")
    assert board.go("continue")["step"] == 3
    logged = [float(line["text"].rpartition("= ")[2]) for line in board.get("tab/log")["lines"]]
    ddof = "torch" in flavour.framework
    assert_close(logged, [step["hidden"][0].std(ddof=ddof) - step["hidden"][0, 0] for step in STEPS[:3]])
    assert_close(float(board.watch(f"std({flavour.weight})")), STEPS[3]["weight"].std(ddof=ddof))
    quotient = "'float64'" if flavour.framework == "tensorflow" else "'float32'"
    assert board.watch(f"({flavour.weight}.int() / 2).dtype") == quotient
    assert_close([row["summary"]["mean"] for row in board.history("loss")], [step["loss"] for step in STEPS[:3]])
    board.command("detach")
    assert_untouched(program)


def test_the_update_is_the_rate_times_the_gradient_and_edits_take_effect(board, start, flavour):
    program, weight = start(), flavour.weight
    board.break_at("optimizer.before_step", "optimizer.after_step")
    board.go()
    assert_close(flavour.oriented(board.value(weight)), STEPS[0]["weight"])
    assert board.go()["tensor"] == "optimizer.after_step"
    assert float(board.watch(f"abs(prev({weight}) - {weight} - {RATE} * {weight}.grad).max()")) < 1e-7
    assert float(board.watch(f"abs(prev({weight}) - {weight}).max()")) > 1e-5
    assert board.go("continue")["step"] == 1
    board.assign(f"{weight}.grad", "", "0")
    board.go()
    assert_close(flavour.oriented(board.value(weight)), STEPS[1]["weight"])
    board.clear_breakpoints()
    board.go("to_tensor", tensors=["hidden"])
    with pytest.raises(Refused, match=r"shape \[2\] does not fit \[5\]"):
        board.assign("hidden", "[0]", "[1, 2]")
    with pytest.raises(Refused, match="cannot be set at this stop"):
        board.assign("root", "", "0")
    board.assign("hidden", "[:, :]", "0")
    board.go("next_step")
    board.assign(weight, "...", f"{weight} * 0")
    assert board.get("tab/log")["lines"][-1]["text"] == f"Set {weight}[...] = {weight} * 0"
    board.command("continue")
    losses = program.result()["losses"]
    assert_close(losses[2:4], [np.mean(step["target"] ** 2) for step in STEPS[2:4]])


def test_a_stop_at_a_nan_has_that_steps_values_and_skipping_it_leaves_clean_weights(board, start, flavour):
    program = start("bad=2")
    board.go("next_step")  # This leaves older values, which the next stop must not show.
    stop = board.go("until_nonfinite")
    origin = stop["origin"]
    assert (stop["step"], origin["born"], origin["bad"], origin["weights_changed"]) == (2, "NaN", 1, False)
    assert board.source_line(origin["stack"]).endswith("# root")
    assert origin["output"]["first_bad"] == origin["inputs"][0]["first_bad"] == [2, 1]
    assert board.value(origin["inputs"][0]["name"])[2, 1] == -50
    assert_close(flavour.oriented(board.value(flavour.weight)), STEPS[2]["weight"])

    assert board.value("input")[2, 1] == -100
    assert_close(board.value("hidden")[:2], STEPS[2]["hidden"][:2])
    assert np.isnan(board.value("hidden")[2]).all() and board.watch("loss") == "nan"
    if flavour.path == FLAVOURS["keras-fit"].path:
        assert_close(board.value("labels"), STEPS[2]["target"])
    for tensor in ("input", "root", "hidden", "head", "loss"):
        assert (board.history(tensor)[-1]["when"], board.history(tensor)[-1]["is_older"]) == ("step 2", False)

    board.command("until_nonfinite", skip_update=True)
    assert_close(program.result()["weight"], expected(skip=2)[1])


def test_a_bad_update_can_be_let_through(board, debug, flavour):
    program = debug(flavour.framework, flavour.path, flags=["--no-wait", "--break-on=nonfinite"], arguments=["bad=1"])
    assert board.next_stop()["step"] == 1
    board.command("continue", let_through=True)
    assert np.isnan(program.result()["weight"]).any()


def test_a_long_run_is_shown_live_stopped_midway_and_ended_by_ctrl_c_inside_a_step(board, start, flavour):
    program = start("steps=60000")
    board.command("continue")
    names = ["input", "root", "hidden.grad", flavour.weight, f"{flavour.weight}.grad"]
    first = board.live_frame(names, batch_element=2)
    later = board.live_frame(names, seen=first["number"], batch_element=2)["frame"]
    assert later["step"] > first["frame"]["step"]
    assert board.state()["program"]["stop"] is None
    section = later["sections"][1]
    assert (section["name"], section["shape"], section["style"]) == ("root", [4, 3], "bars")
    assert_close(unpack(Packed(**section["picture"])).ravel(), STEPS[later["step"] % 6]["root"][2])
    board.break_at("root")
    stop = board.next_stop()
    assert_close(board.value("root"), STEPS[stop["step"] % 6]["root"])
    board.clear_breakpoints()
    board.command("continue")
    assert board.go("pause")["reason"] == "pause"

    board.go("to_tensor", tensors=["hidden.grad" if "hidden.grad" in board.tensors() else "hidden"])
    program.popen.send_signal(signal.SIGINT)
    program.finish(-signal.SIGINT)
    assert "KeyboardInterrupt" in program.stderr


def test_the_classic_routes_step_it(board, debug, flavour):
    gate = {"mode": "set_state", "node_name": "loss", "output_slot": 0, "debug_op": "DebugIdentity"}
    board.get("gated_grpc", state="break", **gate)
    program = debug(flavour.framework, flavour.path)
    first = board.get("comm", pos=1)
    run_key = json.dumps(first["data"]["run_key"])
    gated = board.get("gated_grpc", mode="retrieve_all", run_key=run_key)["gated_grpc_tensors"]
    assert "hidden" in [row[0] for rows in gated.values() for row in rows]
    assert any(
        b'name: "hidden"' in board.request("debugger_graph", run_key=run_key, device_name=each) for each in gated
    )
    for _ in range(3):
        board.get("ack")
    messages = [board.get("comm", pos=position) for position in (2, 3, 4)]
    assert [each["type"] for each in (first, *messages)] == ["meta", "tensor", "meta", "tensor"]
    assert_close(messages[2]["data"]["values"], STEPS[1]["loss"])
    history = board.get("tensor_data", watch_key="loss:0:DebugIdentity", time_indices=":")["tensor_data"]
    assert_close(history, [step["loss"] for step in STEPS[:2]])
    board.command("detach")
    assert_untouched(program)


def test_when_tensorboard_dies_training_goes_on_with_one_warning(board, start):
    program = start()
    board.break_at("hidden")
    board.go()
    board.process.kill()
    assert_untouched(program)
    assert program.stderr.count("lost TensorBoard") == 1
