"""`tbdbg.watch` shows whatever TensorFlow or Keras object it can, and says why of any other."""

import pytest
from support.harness import PROGRAMS

ANYWHERE = {"variable": [1, 2], "weight": [3, 4], "text": b"1", "eight": 1, "quantized": [255]}
ONLY_EAGERLY = {"constant": 5, "sparse": [[0, 2]], "words": [b"", b"a"], "slices": [[0], [1]]}
NOWHERE = "vast outside ragged handle variant array dataset extension symbolic escaped unbuilt layer none object"


@pytest.mark.parametrize(
    ("way", "shown"), [("eager", ANYWHERE | ONLY_EAGERLY), ("graph", ANYWHERE)], ids=["eager", "graph"]
)
def test_every_leaf_is_shown_or_has_a_notice(board, debug, way, shown):
    program = debug("tensorflow", PROGRAMS / "tensorflow" / "watched_leaves.py", arguments=[way])
    board.next_stop()
    assert board.go("continue")["reason"] == "call"
    assert {name: board.value(name).tolist() for name in shown} == shown
    noticed = {text.split("'")[1] for text in board.state()["program"]["notices"]}
    assert noticed == {*NOWHERE.split(), *ONLY_EAGERLY} - set(shown)
    board.command("continue")
    program.finish()
