"""Breakpoints on lines work beside pdb and coverage, and on other threads. These need no framework."""

import json

from support.harness import PROGRAMS

LOOP = PROGRAMS / "plain" / "lines_beside_tools.py"


def _stop_at_both_kinds_of_line(board, path):
    board.next_stop()
    board.break_on_line(path, "return doubled")
    board.break_on_line(path, "last = total")


def test_pdb_and_line_breakpoints_both_stop(board, launch):
    process = launch(board, LOOP, "--pdb")
    _stop_at_both_kinds_of_line(board, LOOP)
    assert [board.line_at(board.go("continue")) for _ in range(3)] == [
        "return doubled",
        "last = total",
        "return doubled",
    ]
    for command in ("p total * 100", "next", "p total * 111", "continue"):
        process.tell(command)
    stops = [board.go("continue") for _ in range(3)]
    assert [board.line_at(each) for each in stops] == ["last = total", "return doubled", "last = total"]
    board.command("continue")
    assert all(word in process.finish() for word in ("(Pdb) 200", "(Pdb) 222", "done"))


def test_coverage_measures_the_same_lines_beside_line_breakpoints(board, python):
    process = python("-m", "coverage", "run", f"--include={LOOP}", LOOP, f"--attach={board.address}")
    _stop_at_both_kinds_of_line(board, LOOP)
    assert [board.line_at(board.go("continue")) for _ in range(4)] == ["return doubled", "last = total"] * 2
    assert board.line_at(board.go("step_over")) == "tbdbg.step()"
    board.clear_breakpoints()
    board.command("continue")
    process.finish()
    assert "Warning" not in process.stderr
    report = json.loads(python("-m", "coverage", "json", "-q", "-o", "-").finish())
    (measured,) = report["files"].values()
    never_run = [number for number, line in enumerate(LOOP.read_text().splitlines(), 1) if "breakpoint()" in line]
    assert measured["missing_lines"] == never_run


def test_a_module_that_is_imported_later_and_a_thread_of_the_programs_own_stop_too(board, launch):
    module = PROGRAMS / "plain" / "lines_halving.py"
    process = launch(board, PROGRAMS / "plain" / "lines_in_thread.py")
    board.next_stop()
    assert board.get("tab/files", text="halving")["paths"][0] == str(module)
    board.break_on_line(module, "half = ")
    board.go("continue")
    assert board.line_at(board.go("step_over")) == "return half"
    assert board.watch("half") == "4.5"
    board.command("continue")
    process.finish()


def test_a_breakpoint_that_is_removed_while_the_program_runs_does_not_stop_it(board, launch):
    path = PROGRAMS / "plain" / "lines_after_input.py"
    process = launch(board, path)
    board.next_stop()
    board.break_on_line(path, "last = 1")
    board.command("continue")
    process.wait_for("reading")
    board.clear_breakpoints()
    board.get("tab/files", text=path.stem)  # The program has the new orders once it has answered this.
    process.tell()
    process.finish()
