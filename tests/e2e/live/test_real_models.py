"""Live shows of a real model the part that it says it shows."""

import numpy as np
from support.harness import PROGRAMS, eventually

from tb_debugger_plugin.tensors.packing import Packed, unpack

TORCH = PROGRAMS / "pytorch" / "live_models.py"
AXES = {
    "input": 1,
    "embed": 1,
    "embed.grad": 1,
    "position": None,
    "encoder.layers.0.linear1": 1,
    "encoder.layers.0.self_attn.attention_weights": 0,
    "lstm": 0,
    "lstm.out1": 1,
    "head": 0,
}


def picture(section):
    return unpack(Packed(**section["picture"]))


def sections(reply):
    return {each["name"]: each for each in reply["frame"]["sections"]}


def values_then_run(board, names):
    """Every step computes the same, so the values of one stop are those of each later frame."""
    board.next_stop()
    board.go("steps", steps=2)
    values = {name: board.value(name) for name in names}
    board.command("continue")
    board.wait_for_program(lambda program: program["step"] > 2)
    return values


def assert_cut_along_the_batch(shown, values, example):
    for name, axis in AXES.items():
        wanted = values[name] if axis is None else values[name].take(example, axis)
        assert shown[name]["axis"] == axis, name
        np.testing.assert_allclose(picture(shown[name]).reshape(wanted.shape), wanted, atol=1e-6, err_msg=name)


def test_each_window_gets_its_own_example_along_each_tensors_batch_axis(board, debug):
    debug("torch", TORCH, arguments=["sequence_first", 7])
    board.next_stop()
    board.go("to_tensor", tensors=["embed"])
    assert sections(board.live_frame(["embed"]))["embed"]["shows"] == "index 0 of axis 0, batch axis unknown"
    board.post("record", settings={"tensors": ["embed"]})
    assert "paused" in board.state()["program"]["recording"]["notes"][0]
    board.post("record", settings=None)
    assert "Nothing was recorded: the program was paused" in board.state()["program"]["recording"]["notes"][0]
    board.go("steps", steps=2)
    values = {name: board.value(name) for name in AXES}
    board.command("continue")

    for viewer, example in [("one", 1), ("other", 3), ("one", 1), ("other", 3)]:
        shown = sections(board.live_frame(list(AXES), viewer=viewer, batch_element=example))
        assert_cut_along_the_batch(shown, values, example)
    assert [shown[name]["shows"] for name in ("embed", "position")] == ["example 3 on axis 1", "whole, no batch axis"]
    past = sections(board.live_frame(["embed"], batch_element=4))["embed"]
    assert past["picture"] is None and past["note"] == "No example 4: this batch has examples 0 to 3"


def test_the_batch_is_found_where_it_is_as_long_as_the_sequence_and_a_click_fetches_the_whole_value(board, debug):
    debug("torch", TORCH, arguments=["sequence_first", 4])
    values = values_then_run(board, AXES)
    assert_cut_along_the_batch(sections(board.live_frame(list(AXES), batch_element=2)), values, 2)

    board.post("live", viewer="test", settings={"tensors": []}, keep="embed")
    eventually(lambda: board.history("embed")[-1]["step"] > 2)
    np.testing.assert_array_equal(board.value("embed"), values["embed"])
    assert board.state()["program"]["stop"] is None


def test_a_containers_maps_keep_their_channels_and_it_repeats_a_layer_only_if_it_has_the_same_numbers(board, debug):
    debug("torch", TORCH, arguments=["feature_maps"])
    values = values_then_run(board, ["input", "0", "1", "1.grad"])
    for name, section in sections(board.live_frame(list(values), batch_element=1)).items():
        np.testing.assert_allclose(picture(section), values[name][1], err_msg=name)
    rows = board.tensors()
    repeats = {name: row["same_as"] for name, row in rows.items() if row["same_as"]}
    assert repeats == {"0": "0.1", "0.grad": "0.1.grad", "output": "1", "output.grad": "1.grad"}
    assert rows["1"]["layout"] == "channels_first"


def test_layers_keep_their_order_when_the_passes_of_a_step_differ_in_length(board, debug):
    debug("torch", TORCH, arguments=["uneven_passes"])
    values_then_run(board, [])
    forward = [name for name, row in board.tensors().items() if row["kind"] in ("input", "activation")]
    assert forward == ["input", "0", "1", "2", "output"]


def test_keras_containers_and_position_embeddings_are_told_apart_inside_a_graph(board, debug):
    debug("tensorflow", PROGRAMS / "keras" / "live_containers.py")
    values = values_then_run(board, ["net/gate", "net/gate/position"])
    shown = sections(board.live_frame(list(values), batch_element=2))
    np.testing.assert_allclose(picture(shown["net/gate"]), np.moveaxis(values["net/gate"][2], -1, 0), atol=1e-6)
    position = shown["net/gate/position"]
    assert (position["shows"], position["is_transposed"]) == ("whole, no batch axis", True)
    np.testing.assert_allclose(picture(position)[0].T, values["net/gate/position"])
    rows = board.tensors()
    assert [rows[name]["same_as"] for name in ("net/block", "net/gate", "net")] == ["net/block/relu", "", "net/gate"]


def test_a_generators_gradients_stay_on_screen_and_say_which_step_they_are_of(board, debug):
    debug("torch", TORCH, arguments=["gan"], flags=["--no-wait"])
    names = ["maker.0", "maker.0.grad", "maker.0.weight.grad"]
    board.wait(lambda state: state["program"])
    number, steps = board.live_frame(names, fps=30)["number"], set()
    while len(steps) < 3:
        reply = board.post("live", viewer="test", settings={"tensors": names, "fps": 30}, seen=number)
        if reply["frame"]:
            number, shown = reply["number"], sections(reply)
            assert list(shown) == names
            gradient = shown["maker.0.grad"]
            step = gradient["moment"]["step"]
            assert picture(gradient).ravel().tolist() == [step] * 3
            assert gradient["older"].startswith(f"step {step}") and step < reply["frame"]["step"]
            steps.add(step)
