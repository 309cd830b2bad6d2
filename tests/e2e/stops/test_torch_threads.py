"""Two threads train a model each."""

import json

from support.harness import PROGRAMS, free_port

from tb_debugger_plugin.schema.catalog import BEFORE_UPDATE

TWO_THREADS = PROGRAMS / "pytorch" / "two_threads.py"


def test_a_stop_reads_no_gradient_that_another_thread_may_be_writing(board, debug):
    program = debug("torch", TWO_THREADS, arguments=["note_who_reads_gradients"], flags=["--break-on", "nonfinite"])
    board.next_stop()
    board.break_at(BEFORE_UPDATE)
    for _ in range(7):
        board.go("continue")
    board.command("detach")
    assert program.result() == [[False, False], [True, True]]


def test_a_fault_on_one_thread_is_found_and_skipping_it_leaves_the_other_alone(warm, tmp_path):
    program = TWO_THREADS, "fault_on_the_main_thread"
    warm("torch", "tb-debugger", "check", "--report=report.json", *program).finish(3)
    report = json.loads((tmp_path / "report.json").read_text())
    assert TWO_THREADS.read_text().splitlines()[report["origin"]["line"] - 1].endswith("# origin")
    assert "Several threads" in report["caveat"]
    flags = "--no-wait", "--break-on=nonfinite", f"--address=localhost:{free_port()}"
    assert warm("torch", "tb-debugger", "run", *flags, *program).finish() == warm("torch", *program).finish()
