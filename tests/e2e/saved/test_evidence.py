"""What a run leaves behind: which stops and reports are kept, and what reaches the log and the findings' file."""

import json
import os
import re
import signal

import pytest
from support.harness import BIN, PROGRAMS, Client, free_port
from support.written_stops import write_stop

import tb_debugger_plugin as tbdbg

# It takes a letter for each step: "." is healthy, "s" has a NaN from sqrt, and "l" one from log.
LOOP = PROGRAMS / "pytorch" / "evidence_loop.py"
OVERNIGHT = "tb-debugger", "check", "--on-fault=skip", "--save=stops", "--report=report.json"


def steps_in(folder):
    return sorted(int(found[1]) for path in folder.iterdir() if (found := re.search(r"-step(\d+)$", path.name)))


def test_the_first_of_each_streak_and_origin_is_kept_beside_the_newest(warm, tmp_path):
    warm("torch", *OVERNIGHT, LOOP, ".s.s.l.s.s.ssllsss.").finish(3)
    report = json.loads((tmp_path / "report.json").read_text())
    assert steps_in(tmp_path / "stops") == [1, 5, 11, 15, 16, 17]
    assert (report["step"], [each["step"] for each in report["others"]]) == (11, [1, 5, 15, 16, 17])
    assert all(tbdbg.load(each["saved"]).report["step"] == each["step"] for each in (report, *report["others"]))


def test_a_report_to_a_stream_is_written_once_and_has_no_file_beside_it(warm, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDWR | os.O_NONBLOCK)
    warm("torch", "tb-debugger", "check", "--on-fault=skip", "--report=pipe", LOOP, ".ss.").finish(3)
    with open(reader, "rb") as pipe:
        report = json.loads(pipe.read())
    assert (report["step"], report["arrays"]) == (1, None) and not list(tmp_path.glob("*.npz"))


def test_only_this_processes_untouched_stops_are_removed(warm, tmp_path):
    stops = tmp_path / "stops"
    others = [write_stop(stops) for _ in range(5)]
    (stops / ".stop-words").mkdir()
    os.utime(stops / ".stop-words", (0, 0))
    process = warm("torch", *OVERNIGHT, LOOP, "s.s.s.s.", "wait", "s." * 5)
    process.wait_for("saved\n")
    renamed, annotated, shared = (next(stops.glob(f"*-step{step}")) for step in (2, 4, 6))
    renamed = renamed.rename(f"{renamed}-keep")
    (annotated / "notes.txt").write_text("look at row 2")
    (shared / "stop.json").chmod(0o644)
    process.tell()
    process.finish(3)
    assert all(each.exists() for each in (*others, renamed, annotated / "notes.txt", stops / ".stop-words"))
    assert set(steps_in(stops)) == {0, 4, 6, 7, 12, 14, 16}  # Step 7 is the other job's.


def test_check_blocks_in_a_loop_share_one_bound(warm, tmp_path):
    warm("torch", LOOP, "blocks").finish()
    assert steps_in(tmp_path / "stops") == [0, 3, 4, 5]


def test_a_job_that_is_killed_has_told_its_findings_and_gaps(warm, tmp_path):
    (tmp_path / "findings.json").write_text("an earlier run's")
    process = warm(
        "torch", "tb-debugger", "check", "--findings=findings.json", PROGRAMS / "pytorch" / "evidence_killed.py"
    )
    assert json.loads(process.finish(-signal.SIGKILL))["findings"] == []
    written = json.loads((tmp_path / "findings.json").read_text())
    assert [each["rule"] for each in written["findings"]] == ["double-softmax"]
    assert written["unfinished"] and written["gaps"] == ["A gap."] and "finding double-softmax" in process.stderr


@pytest.mark.parametrize(
    ("ending", "status", "last_words"),
    [
        ("exit=75", 75, "trained on past 1 fault; the script then ended with a status of its own."),
        ("raise", 1, "trained on past 1 fault; the script then ended with a status of its own."),
        ("exit=0", 3, "trained on past 1 fault."),
        ("s" * 10, 3, "stopped after 11 faults."),
    ],
)
def test_after_a_skipped_fault_a_failing_status_is_the_scripts(warm, ending, status, last_words):
    process = warm("torch", "tb-debugger", "check", "--on-fault=skip", LOOP, ".s.", ending)
    process.finish(status)
    assert process.stderr.endswith(f"{last_words}\n")


def test_names_that_are_not_utf8_lose_neither_a_stop_nor_a_recording(warm, script, start_tensorboard, tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    (tmp_path / odd).mkdir()
    job = script((PROGRAMS / "pytorch" / "evidence_odd_names.py").read_text(), name=f"{odd}/t.py")
    flags = "--break-on=exception", f"--save={odd}/stops", f"--report={odd}/report.json"
    warm("torch", "tb-debugger", "check", *flags, job, odd).finish(3)
    stop = tbdbg.load(tmp_path / odd / "stops")
    assert stop.report["cause"] == r"cannot decode caf\udce9" and stop.tensors[r"caf\udce9.weight"].shape == (1, 2)
    board = start_tensorboard(logdir=tmp_path, debugger_port=None)
    ((_, row),) = board.saved_stops(1).items()
    board.program = row["id"]
    assert "raise ValueError" in board.source_line(board.state()["program"]["stop"]["stack"])
    for name in "ab":
        warm("torch", "tb-debugger", "record", f"--out={odd}/{name}", job, odd, name).finish()
    assert r"caf\udce9/t.py" in warm("torch", "tb-debugger", "diff", f"{odd}/a", f"{odd}/b").finish()


def test_flags_mean_what_people_type_and_the_log_is_plain_and_true(warm, tmp_path):
    flags = "--break-on=nonfinite", "--break-on=exception", "--report=~/r.json", "--findings=~/f.json", "--save=~/s"
    (home := tmp_path / "home").mkdir()
    process = warm(
        "torch", "tb-debugger", "check", *flags, PROGRAMS / "pytorch" / "evidence_escapes.py", env={"HOME": str(home)}
    )
    process.finish(3)
    assert r"fc\x1b[2J\x9b" in process.stderr and not re.search("[\x1b\x9b]", process.stderr)
    assert json.loads((home / "r.json").read_text())["kind"] == "nonfinite" and (home / "f.json").exists()
    size = sum(each.stat().st_size for each in home.glob("s/*/*"))
    assert size > 4e6 and f"saved the stop ({size / 2**20:.1f} MiB)" in process.stderr


def test_viewers_that_start_together_each_show_their_own(spawn, tmp_path):
    def url_of(process):
        return re.search(r"(http://\S+/)#debugger", process.wait_for("#debugger"))[1]

    runs, port = os.path.join(os.path.dirname(__file__), "..", "..", "fixtures", "run-format-1"), free_port()
    compare = BIN / "tb-debugger", "diff", "--open", f"{runs}/before", f"{runs}/after"
    opened = {text: spawn(BIN / "tb-debugger", "open", write_stop(tmp_path / text, text=text)) for text in "ab"}
    compared, fixed = spawn(*compare), spawn(*compare, f"--port={port}")
    for text, process in opened.items():
        assert Client(url_of(process)).wait_for_status("saved")["stop"]["text"] == text
    assert Client(url_of(compared)).get("tab/saved")["compared"] and url_of(fixed) == f"http://localhost:{port}/"
    late = spawn(BIN / "tb-debugger", "open", f"--port={port}", tmp_path / "a")
    late.finish(2)
    assert f"port {port}, it was already in use" in late.stderr
