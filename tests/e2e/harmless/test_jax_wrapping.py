"""A jitted function stays what it was, whenever it was made, and costs no compiling while nothing is asked for."""

import json

from support.flavours import FLAVOURS
from support.harness import PROGRAMS

CASES = PROGRAMS / "jax" / "wrapped_functions.py"


def test_while_nothing_is_asked_for_nothing_more_is_compiled(warm, debug, board):
    plain = warm("jax", CASES, "compilations")
    attached = debug("jax", CASES, flags=["--no-wait"], arguments=["compilations"])
    assert attached.result() == plain.result() and plain.result()[1]
    assert board.wait_for_status("ended")["step"] == 6 and board.tensors()["hidden"]["shape"] == [4, 5]


def test_a_wrapped_function_keeps_its_attributes_and_its_errors(warm):
    plain = warm("jax", CASES, "attributes_and_errors")
    checked = warm("jax", "tb-debugger", "check", CASES, "attributes_and_errors")
    assert checked.result() == plain.result()


def test_what_was_made_and_compiled_before_attaching_is_checked_and_is_let_go_after(warm):
    assert warm("jax", CASES, "made_before_attaching").result() == ["log", True, True, "log", True, True, "log"]


def test_a_print_inside_a_step_comes_once_though_the_step_is_run_again(checked):
    run = checked("jax", FLAVOURS["linen"].path, "bad=2", "print=1", flags=["--on-fault=skip"], status=3)
    *prints, last = run.printed.splitlines()
    assert len(prints) == len(json.loads(last)["losses"]) == 6
