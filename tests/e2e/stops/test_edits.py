"""An edit takes effect once and can be undone, or it is refused with the reason."""

import http.client
import io
import urllib.parse
from contextlib import closing

import numpy as np
import pytest
from support.harness import PROGRAMS, Refused

TORCH = PROGRAMS / "pytorch" / "large_embedding.py"
KERAS = PROGRAMS / "keras" / "one_dense_layer.py"


def test_an_edit_names_the_value_on_screen_and_edits_are_undone_in_turn(board, debug):
    debug("torch", TORCH)
    board.next_stop()
    weight, table, sample = board.value("2.weight"), board.value("0.weight", "[7]"), board.history("2.weight")[-1]["id"]
    board.assign("2.weight", "", "2.weight * 0.5", sample=sample)
    with pytest.raises(Refused, match="has a later value"):
        board.assign("2.weight", "", "2.weight * 0.5", sample=sample)
    board.assign("0.weight", "[[7, 9]][0, 3]", "5")
    assert board.value("0.weight", "[7, 3]") == 5 and (board.value("0.weight", "[7]") != table).sum() == 1
    with pytest.raises(Refused, match="no elements to set"):
        board.assign("2.weight", "[5:]", "1")
    program = board.state()["program"]
    board.post("undo", stop=program["stop"]["id"], edit=program["last_edit_id"])
    with pytest.raises(Refused, match="undone already"):
        board.post("undo", stop=program["stop"]["id"], edit=program["last_edit_id"])
    np.testing.assert_array_equal(board.value("0.weight", "[7]"), table)
    np.testing.assert_array_equal(board.value("2.weight"), weight * 0.5)
    board.undo()
    np.testing.assert_array_equal(board.value("2.weight"), weight)
    with pytest.raises(Refused, match="nothing has been set"):
        board.undo()
    assert [text.split()[0] for text in board.log()] == ["Set", "Set", "Undid", "Undid"]
    assert [len(board.history(name)) for name in ("0.weight", "2.weight")] == [1, 1]


def test_the_previous_value_is_the_one_that_the_program_went_on_with(board, debug):
    debug("torch", TORCH)
    board.next_stop()
    change = "abs(2.weight - prev(2.weight)).max()"
    board.break_at("optimizer.after_step", action="log", message=change)
    board.go("next_step")
    assert board.watch("2.weight.grad is None") == "True"
    board.assign("2.weight", "", "2.weight * 0.5")
    for name in ("0.weight", "2.weight"):
        board.assign(name, "[0]", "100")
        board.value(f"=`{name}`[0] + 1")
        board.undo()
    assert board.watch("allclose(2.weight, prev(2.weight) * 0.5) and prev(0.weight).max() < 100") == "True"
    board.break_at("", condition="2.weight.grad is not None and 2.weight.grad.norm() > 0")
    assert board.go("continue")["tensor"] == "optimizer.before_step"
    board.go("to_tensor", tensors=["optimizer.after_step"])
    assert board.watch("2.weight.grad is None") == "False"
    update = 0.1 * abs(board.value("2.weight.grad")).max()
    np.testing.assert_allclose([float(board.watch(change)), float(board.log()[-1].split()[-1])], update, rtol=1e-3)
    assert all(each["summary"]["max"] < 100 for each in board.history("=`2.weight`[0] + 1"))


def test_a_large_tensors_change_is_counted_and_found_in_merged_cells(board, debug):
    debug("torch", TORCH)
    board.next_stop()
    board.go("to_tensor", tensors=["optimizer.before_step"])
    assert board.watch("minimum(1.input.min(), 0) < 0 and allclose(maximum(1.input, 0), 2.input)") == "True"
    moved = -0.1 * board.value("0.weight.grad", "[41234]")
    board.go("to_tensor", tensors=["optimizer.after_step"])
    with pytest.raises(Refused, match="used this gradient already"):
        board.assign("2.weight.grad", "", "0")
    *_, earlier, now = (each["id"] for each in board.history("0.weight"))
    counted = board.post("query", sample=now, earlier=earlier, query={"type": "statistics"})
    assert counted["counts"] == [np.count_nonzero(moved)]
    spans = {"rows": {"axis": 0, "start": 0, "stop": 60_000, "cells": 60}}
    spans["columns"] = {"axis": 1, "start": 0, "stop": 32, "cells": 32}
    window = board.post("query", sample=now, earlier=earlier, query={"type": "window", "index": [0, 0], **spans})
    cells = np.frombuffer(window["array"]["data"]).reshape(60, 32)
    np.testing.assert_allclose(cells[41], moved, atol=1e-6)
    assert not np.delete(cells, 41, 0).any()


def test_a_download_that_is_read_slowly_is_whole_though_the_program_has_gone_on(board, debug):
    process = debug("torch", TORCH, arguments=[400_000])
    board.next_stop()
    last = board.value("0.weight", "[-1]")
    query = urllib.parse.urlencode({"sample": board.history("0.weight")[-1]["id"], "format": "npy"})
    with closing(http.client.HTTPConnection("localhost", board.port)) as connection:
        connection.request("GET", f"/data/plugin/debugger/tab/download?{query}")
        reply = connection.getresponse()
        board.command("continue")
        process.finish()
        table = np.load(io.BytesIO(reply.read()))
    np.testing.assert_array_equal(table[-1], last)


@pytest.mark.parametrize(
    ("activation", "loss", "mode", "wanted"),
    [
        ("softmax", "categorical_crossentropy", "graph", None),
        ("sigmoid", "binary_crossentropy", "graph", None),
        ("softmax", "categorical_crossentropy", "eager", -np.log(0.75)),
        ("sigmoid", "mse", "graph", 0.0625),
    ],
)
def test_a_keras_output_that_the_loss_looks_behind_is_refused(board, debug, activation, loss, mode, wanted):
    debug("tensorflow", KERAS, arguments=[activation, loss, mode])
    board.next_stop()
    name = board.go("to_tensor", tensors=["out"])["tensor"]
    if wanted is None:
        with pytest.raises(Refused, match="reads the logits"):
            board.assign(name, "", "[0.25, 0.75]")
        return
    board.assign(name, "", "[0.25, 0.75]")
    board.go("to_tensor", tensors=["loss"])
    assert board.value("loss") == pytest.approx(wanted, rel=1e-5)
