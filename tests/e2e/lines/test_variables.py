"""The variables of a stop's frames: live, at a fault and in a saved stop."""

import numpy as np
import pytest
from support.harness import PROGRAMS, Refused

import tb_debugger_plugin as tbdbg

KINDS = PROGRAMS / "pytorch" / "variables_of_every_kind.py"
FAULTY = PROGRAMS / "pytorch" / "variables_at_fault.py"
WATCHES = {
    "x.sum() + LIMIT": "9",
    "self.config.rate * 4": "1",
    "self.config.name == 'small'": "True",
    "self.blocks[-1].weight.shape": "[3, 2]",
    "self.blocks[0].in_features": "2",
    "batch['ids'][0, 1] + batch.ids.size(-1)": "4",
    "batch[#1] + batch[3].left": "6.5",
    "traps[0].inner.max() + traps[1]['a'] + traps[2][0] + traps[3] + traps[5][#0]": "12",
    "size[-1]": "2",
    "subclass.sum()": "2",
    "isnan(bad).sum()": "1",
    "large[-1] - large[9:].min()": "1999990",
    "$step + step": "41",
    "$loss": "12.5",
    "batch[3].right": "batch[3].right is None",
    "batch[3].right is None and batch is not None and len(batch) + len(many)": "253",
    "batch[3].right is not None and batch[3].right.shape[0] > 1": "False",
    "blocks.0.weight.grad is None and `blocks.1.bias.grad` is None": "True",
    "(x * self.config.rate).dtype": "'float32'",
    "batch": "batch is of type UserDict: 3 items",
}


def _check_variables(board):
    own = board.variables()
    assert list(own)[:3] == ["self", "x", "step"]
    assert (own["bad"]["dtype"], own["bad"]["shape"], own["bad"]["summary"]["nan"]) == ("bfloat16", [2], 1)
    texts = [own[name]["text"] for name in ("phase", "path", "many", "meta")]
    assert texts == ["Phase.TRAIN", "PosixPath('a')", "250 items", "float32 [4], with no numbers to read"]
    texts = [own[name]["text"] for name in ("device", "size", "dates")]
    assert texts == ["device(type='cpu')", "torch.Size([1, 2])", "datetime64[D] [2]"]
    assert own["records"]["text"].startswith("cannot be read")
    assert list(board.variables("self")) == ["training", "config", "blocks"]
    assert {name: each["text"] for name, each in board.variables("self.config").items()} == {
        "rate": "0.25",
        "name": "'small'",
    }
    assert [each["text"] for each in board.variables("traps").values()] == [
        "",
        "1 item",
        "1 item",
        "3",
        "'s'",
        "1 item",
    ]
    assert list(board.variables("traps[0]")) == ["inner"]
    outer = board.variables(function="<module>")
    assert "epoch" in outer and not {"torch", "Net", "trap", "__name__"} & outer.keys()
    assert board.watch("epoch + 1", "<module>") == "1"
    assert board.value("=large * 2", "[-2:]").tolist() == [3999996, 3999998]
    np.testing.assert_array_equal(board.value("=$self.blocks[1].bias"), board.value("blocks.1.bias"))


def test_every_kind_of_variable_is_read_live_and_saved_and_none_of_the_programs_code_runs(board, debug):
    process = debug("torch", KINDS)
    board.next_stop()
    stop = board.go("continue")
    _check_variables(board)
    assert {text: board.watch(text) for text in WATCHES} == WATCHES
    assert board.watch("self.blocks[0].weight.grad is None") == "True"
    assert "is a property" in board.watch("thing.costly")
    assert [each["text"] for each in board.listing("many", start=200)["variables"]] == list(map(str, range(200, 250)))
    board.post("save", stop=stop["id"])
    (row,) = board.saved_stops(1).values()
    board.wait_for_program(lambda program: not program["saving"])
    board.command("continue")
    assert process.finish() == "[]\n"
    assert "only while the program is paused" in board.watch("many[0]")

    board.program = row["id"]
    _check_variables(board)
    in_frame = {text: result for text, result in WATCHES.items() if "LIMIT" not in text}
    assert {text: board.watch(text) for text in in_frame} == in_frame
    assert board.listing("many")["note"] == "150 of 250 were not saved."
    saved = tbdbg.load(row["path"])
    assert b"hf_private" not in (saved.path / "contents.json").read_bytes().replace(b'\\"hf_private\\"', b"")
    assert not [name for name in saved.tensors if name.startswith("=")]


def test_at_a_nan_the_guilty_function_has_its_variables_as_they_were_at_the_origin(board, debug):
    debug("torch", FAULTY, arguments=["nan"])
    board.next_stop()
    assert board.go("until_nonfinite")["reason"] == "nonfinite"
    assert "running the step again" in board.listing()["note"]
    own = board.variables()
    assert board.watch("shifted") == "[[-2, -2, -2]]"
    assert "scores" not in own
    np.testing.assert_array_equal(board.value("=hidden"), abs(board.value("=weight.sum(1) + bias"))[None])
    update = FAULTY.read_text().splitlines().index("    optimizer.step()") + 1
    assert f"has gone on to line {update}" in board.listing(function="<module>")["note"]
    assert board.watch("turn", "<module>") == "2"
    assert board.watch("output.input") == "[[1, 1]]"


def test_at_an_exception_each_frame_has_its_variables_and_nothing_can_be_set(board, debug):
    debug("torch", FAULTY, arguments=["exception"], flags=["--break-on", "exception"])
    board.next_stop()
    stop = board.go("continue")
    assert (stop["reason"], stop["can_step"]) == ("exception", False)
    assert board.variables()["shifted"]["shape"] == [1, 3]
    with pytest.raises(Refused, match="The program is ending"):
        board.assign("weight", "", "0")


def test_a_condition_on_a_tensor_reads_the_calling_frame_and_prefers_listed_tensors(board, debug):
    debug("torch", FAULTY, arguments=["healthy"])
    board.next_stop()
    board.break_at("loss", condition="floor == 3 and loss == $loss")
    assert board.go("continue")["step"] == 2
    board.assign("bias", "", "turn + 0.5")
    assert board.value("bias").tolist() == [2.5] * 3
