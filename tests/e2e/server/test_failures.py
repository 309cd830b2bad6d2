"""Save and the switch for exceptions at a live program, and the tab that outlives a failed one."""

import re
import sys
from http.client import HTTPException
from pathlib import Path

import pytest
from support.harness import BIN, PROGRAMS, Client, Refused, eventually, free_port
from support.written_stops import write_stop

import tb_debugger_plugin as tbdbg

FAILING = PROGRAMS / "plain" / "failing_after_input.py"


def test_save_shows_its_progress_its_error_and_its_result_and_holds_the_program_meanwhile(board, launch):
    job = launch(board, FAILING, "--slow-save")
    board.next_stop()
    board.break_at("x")
    stop = board.go()
    board.logdir.write_text("A file is in the folder's way.")
    board.post("save", stop=stop["id"])
    error = board.wait_for_program(lambda program: program["save_error"])["save_error"]
    assert error.startswith(f"cannot save the stop in {board.logdir}")
    board.logdir.unlink()
    with pytest.raises(Refused, match="409"):
        board.post("save", stop=stop["id"] - 1)

    board.post("save", stop=stop["id"])
    program = board.wait_for_program(lambda program: "0%" in program["saving"])
    assert (program["save_error"], program["notices"]) == ("", [])
    with pytest.raises(Refused, match="is saving"):
        board.command("continue")
    job.tell()
    program = board.wait_for_program(lambda program: not program["saving"])
    path = Path(program["stop"]["saved"])
    assert path.parent == board.logdir / "plugins/debugger/stops" and path in board.saved_stops(1)
    assert tbdbg.load(path).tensors["x"].tolist() == board.value("x").tolist()

    board.post("save", stop=stop["id"])
    board.wait_for_program(lambda program: "0%" in program["saving"])
    job.kill()
    program = board.wait_for_program(lambda program: program["status"] == "lost" and not program["saving"])
    assert program["save_error"] == "the program did not answer"


def test_the_switch_for_exceptions_outlasts_a_restart_of_tensorboard(start_tensorboard, launch):
    first = start_tensorboard()
    job = launch(first, FAILING)
    first.next_stop()
    first.post("stop_on_exceptions", on=True)
    first.command("continue")
    job.wait_for("reading a line")
    first.process.kill()
    board = start_tensorboard(debugger_port=first.debugger_port)
    # A program is listed on its greeting, but can pause only once it has been welcomed and has sent its tensors.
    assert board.wait_for_program(lambda program: program["catalog_version"])["on_exception"]
    job.tell()
    assert board.next_stop()["reason"] == "exception"
    board.command("continue")
    job.finish(1)
    assert board.wait_for_status("failed")["headline"] == "KeyError: 'no such column'"


def test_a_fault_that_the_program_does_not_wait_at_is_no_pause(board, launch):
    job = launch(board, "--no-wait", FAILING)
    job.tell()
    job.finish(1)
    program = board.wait_for_status("failed")
    assert (program["stop"], program["has_waited"], program["last_stop"]["reason"]) == (None, False, "exception")


def is_gone(board):
    try:
        return not board.state()
    except (OSError, HTTPException):
        return True


@pytest.mark.xdist_group("default port")
def test_the_tensorboard_that_run_starts_lists_its_stops_and_outlives_a_failure_until_quit(spawn, tmp_path):
    earlier = write_stop(tmp_path / "stops")
    job = spawn(BIN / "tb-debugger", "run", "--no-wait", "--save", "stops", FAILING)
    board = Client(re.search(r"(http://\S+/)#debugger", job.wait_for("#debugger"))[1])
    assert earlier in board.saved_stops(1) and not board.state()["can_quit"]
    job.tell()
    job.finish(1)
    assert job.has_ended() and f"its tab stays at {board.url}#debugger" in job.stderr
    assert board.wait(lambda state: state["can_quit"] and state["program"])["headline"] == "KeyError: 'no such column'"
    board.post("quit")
    eventually(lambda: is_gone(board))


def test_a_tensorboard_that_was_left_behind_stays_for_a_program_and_ends_once_unused(spawn):
    port = free_port()
    flags = "--load_fast=false", f"--port={free_port()}", f"--debugger_port={port}"
    server = spawn(sys.executable, "-m", "tb_debugger_plugin.hosting.child_tensorboard", *flags)
    board = Client(server.wait_for("CTRL+C").split()[3])
    job = spawn(BIN / "tb-debugger", "run", "--address", f"localhost:{port}", FAILING)
    board.next_stop()
    server.tell("0.5")
    board.command("continue")
    job.wait_for("reading a line")
    assert board.state()["program"]["status"] == "running" and not board.state()["can_quit"]
    job.tell()
    job.finish(1)
    server.finish(0)
