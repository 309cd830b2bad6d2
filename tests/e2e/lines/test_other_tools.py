"""Breakpoints on lines work beside pdb and coverage, and on other threads. These need no framework."""

import json

LOOP = """
    import numpy as np
    import tb_debugger_plugin as tbdbg
    def scaled(x):
        doubled = 2 * x
        return doubled
    for turn in range(3):
        tbdbg.watch("x", np.ones(2))
        total = scaled(turn)
        if turn == 1:
            {extra}
        last = total
        tbdbg.step()
    print("done")
"""


def _stop_at_both_kinds_of_line(board, path):
    board.next_stop()
    board.break_on_line(path, "return doubled")
    board.break_on_line(path, "last = total")


def test_pdb_and_line_breakpoints_both_stop(board, launch, script):
    path = script(LOOP.format(extra="breakpoint()"))
    process = launch(board, path)
    _stop_at_both_kinds_of_line(board, path)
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


def test_coverage_measures_the_same_lines_beside_line_breakpoints(board, python, script, tmp_path):
    attach = f"import tb_debugger_plugin\ntb_debugger_plugin.attach({board.address!r})"
    path = script(attach, LOOP.format(extra="pass"), "if not last:\n    print('never')")
    process = python("-m", "coverage", "run", f"--include={path}", path)
    _stop_at_both_kinds_of_line(board, path)
    assert [board.line_at(board.go("continue")) for _ in range(4)] == ["return doubled", "last = total"] * 2
    assert board.line_at(board.go("step_over")) == "tbdbg.step()"
    board.clear_breakpoints()
    board.command("continue")
    process.finish()
    assert "Warning" not in process.stderr
    report = json.loads(python("-m", "coverage", "json", "-q", "-o", "-").finish())
    assert report["files"]["train.py"]["missing_lines"] == [len(path.read_text().splitlines())]


def test_a_module_that_is_imported_later_and_a_thread_of_the_programs_own_stop_too(board, launch, script):
    module = script("def halved(x):\n    half = x / 2\n    return half", name="parts.py")
    path = script(
        """
        import importlib, threading
        import parts
        import tb_debugger_plugin as tbdbg
        tbdbg.breakpoint()
        importlib.reload(parts)
        worker = threading.Thread(target=parts.halved, args=[9])
        worker.start()
        worker.join()
        """
    )
    process = launch(board, path)
    board.next_stop()
    assert board.get("tab/files", text="parts")["paths"][0] == str(module)
    board.break_on_line(module, "half = ")
    board.go("continue")
    assert board.line_at(board.go("step_over")) == "return half"
    assert board.watch("half") == "4.5"
    board.command("continue")
    process.finish()


def test_a_breakpoint_that_is_removed_while_the_program_runs_does_not_stop_it(board, launch, script):
    path = script("import tb_debugger_plugin as tbdbg\ntbdbg.breakpoint()\nprint('reading')\ninput()\nlast = 1")
    process = launch(board, path)
    board.next_stop()
    board.break_on_line(path, "last = 1")
    board.command("continue")
    process.wait_for("reading")
    board.clear_breakpoints()
    board.get("tab/files", text="train")  # The program has the new orders once it has answered this.
    process.tell()
    process.finish()
