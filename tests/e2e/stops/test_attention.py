"""The listed attention weights are those that the framework's own kernel has used."""

import json

import numpy as np
import pytest
from support.harness import PROGRAMS

from tb_debugger_plugin.tensors.packing import Packed, unpack

CASES = PROGRAMS / "pytorch" / "attention_cases.py"


def test_pytorchs_weights_have_every_kind_of_mask_and_scale_and_outlast_the_update(board, debug):
    process = debug("torch", PROGRAMS / "pytorch" / "attention_masks.py")
    board.next_stop()
    assert board.tensors()["cases.padded.inner.attention_weights"]["kind"] == "attention"
    board.go("to_tensor", tensors=["optimizer.after_step"])
    listed = {name.split(".")[1]: name for name, row in board.tensors().items() if row["kind"] == "attention"}
    wanted = json.loads(process.wait_for("causal"))
    assert listed.keys() == wanted.keys()
    for case, name in listed.items():
        shown = board.value(name)
        np.testing.assert_allclose(shown, np.reshape(wanted[case], shown.shape), atol=1e-5, err_msg=case)
        np.testing.assert_array_equal(board.value(name, "[-1]"), shown[-1])


@pytest.mark.parametrize("framework", ["tensorflow", "keras-torch"])
def test_kerass_weights_are_its_own_scores_at_a_stop_and_in_live(board, warm, framework):
    process = warm(framework, PROGRAMS / "keras" / "attention_scores.py", board.address)
    wanted = json.loads(process.wait_for("]]]]"))
    board.next_stop()
    board.go("to_tensor", tensors=["loss"])
    names = ["causal.attention_weights", "padded.attention_weights"]
    for name, scores in zip(names, wanted, strict=True):
        np.testing.assert_allclose(board.value(name), scores, atol=1e-5)
    np.testing.assert_array_equal(board.value("=padded.input"), board.value("e"))
    board.command("continue")
    frame = board.live_frame(names, batch_element=2)["frame"]
    for section, scores in zip(frame["sections"], wanted, strict=True):
        np.testing.assert_allclose(unpack(Packed(**section["picture"])), scores[2], atol=1e-5)


def test_one_example_of_weights_that_are_too_large_together_can_be_seen(board, debug):
    debug("torch", CASES, arguments=["too_large"])
    board.next_stop()
    board.go("to_tensor", tensors=["output"])
    assert board.value("output.attention_weights", "[7, 0, 3, :5]").tolist() == [0.25] * 4 + [0]
    assert "one example at a time" in board.watch("output.attention_weights.max()")


def test_looking_for_attention_leaves_pytorchs_fast_path_in_place(board, debug):
    process = debug("torch", CASES, arguments=["fast_path"])
    board.next_stop()
    board.go("to_tensor", tensors=["output"])
    board.command("continue")
    assert process.finish() == "1\n"


def test_a_stop_that_check_saves_has_the_weights_the_layers_inputs_and_the_guilty_variables(warm, board):
    warm("torch", "tb-debugger", "check", "--save", board.logdir, PROGRAMS / "pytorch" / "gpt_nan.py").finish(3)
    (row,) = board.saved_stops(1).values()
    board.program = row["id"]
    assert board.variables()["q"]["shape"] == [3, 4, 12, 8] and board.watch("isnan(q).any()") == "False"
    assert np.isnan(board.value("h.0.attn.attention_weights")[..., 0]).all()
    np.testing.assert_array_equal(board.value("=h.0.attn.input"), board.value("=x"))
    np.testing.assert_allclose(board.value("=h.0.input"), board.value("=wte + wpe"))
