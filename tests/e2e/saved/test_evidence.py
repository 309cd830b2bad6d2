"""What a run leaves behind: which stops and reports are kept, and what reaches the log and the findings' file."""

import itertools
import json
import os
import re
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import BIN, Client, free_port
from support.written_stops import write_stop

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.agent.faults.retention import FIRSTS, NEWEST, Retention
from tb_debugger_plugin.agent.health.findings import Findings
from tb_debugger_plugin.agent.uplink.publisher import Publisher
from tb_debugger_plugin.schema.control import Breakpoint
from tb_debugger_plugin.schema.health import Finding

# `train` takes a letter for each step: "." is healthy, "s" has a NaN from sqrt, and "l" one from log.
LOOP = """
import os, sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def train(steps):
    for letter in steps:
        optimizer.zero_grad()
        x = torch.full((3, 2), 1.0 if letter == "." else -1.0)
        model(x.log() if letter == "l" else x.sqrt()).sum().backward()
        optimizer.step()
"""
OVERNIGHT = "tb-debugger", "check", "--on-fault=skip", "--save=stops", "--report=report.json"


def steps_in(folder):
    return sorted(int(found[1]) for path in folder.iterdir() if (found := re.search(r"-step(\d+)$", path.name)))


def test_the_first_of_each_streak_and_origin_is_kept_beside_the_newest(warm, script, tmp_path):
    warm("torch", *OVERNIGHT, script(LOOP, "train('.s.s.l.s.s.ssllsss.')")).finish(3)
    report = json.loads((tmp_path / "report.json").read_text())
    assert steps_in(tmp_path / "stops") == [1, 5, 11, 15, 16, 17]
    assert (report["step"], [each["step"] for each in report["others"]]) == (11, [1, 5, 15, 16, 17])
    assert all(tbdbg.load(each["saved"]).report["step"] == each["step"] for each in (report, *report["others"]))


def test_a_report_to_a_stream_is_written_once_and_has_no_file_beside_it(warm, script, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDWR | os.O_NONBLOCK)
    warm("torch", "tb-debugger", "check", "--on-fault=skip", "--report=pipe", script(LOOP, "train('.ss.')")).finish(3)
    with open(reader, "rb") as pipe:
        report = json.loads(pipe.read())
    assert (report["step"], report["arrays"]) == (1, None) and not list(tmp_path.glob("*.npz"))


@given(st.lists(st.tuples(st.integers(0, 12), st.booleans()), max_size=60))
def test_what_is_kept_is_bounded_and_has_the_causes(faults):
    retention, dropped, first_of, head, streak = Retention(), [], {}, None, None
    for number, (origin, continues) in enumerate(faults):
        dropped += retention.add(number, origin, continues)
        first_of.setdefault(origin, number)
        head, streak = (head, head) if continues and number else (number, streak)
        wanted = {*range(number + 1)[-NEWEST:], head, streak, *itertools.islice(first_of.values(), FIRSTS - 1)}
        assert wanted - {None} <= set(retention.items) and len(retention.items) <= NEWEST + FIRSTS
        assert sorted([*retention.items, *dropped]) == list(range(number + 1))


def test_only_this_processes_untouched_stops_are_removed(warm, script, tmp_path):
    stops = tmp_path / "stops"
    others = [write_stop(stops) for _ in range(5)]
    (stops / ".stop-words").mkdir()
    os.utime(stops / ".stop-words", (0, 0))
    process = warm("torch", *OVERNIGHT, script(LOOP, "train('s.s.s.s.')\nprint('saved')\ninput()\ntrain('s.' * 5)"))
    process.wait_for("saved\n")
    renamed, annotated, shared = (next(stops.glob(f"*-step{step}")) for step in (2, 4, 6))
    renamed = renamed.rename(f"{renamed}-keep")
    (annotated / "notes.txt").write_text("look at row 2")
    (shared / "stop.json").chmod(0o644)
    process.tell()
    process.finish(3)
    assert all(each.exists() for each in (*others, renamed, annotated / "notes.txt", stops / ".stop-words"))
    assert set(steps_in(stops)) == {0, 4, 6, 7, 12, 14, 16}  # Step 7 is the other job's.


def test_check_blocks_in_a_loop_share_one_bound(warm, script, tmp_path):
    blocks = """
    import contextlib, tb_debugger_plugin as tbdbg
    for count in range(6):
        with contextlib.suppress(tbdbg.Fault), tbdbg.check(save="stops"):
            train("." * count + "s")
    """
    warm("torch", script(LOOP, blocks)).finish()
    assert steps_in(tmp_path / "stops") == [0, 3, 4, 5]


def test_a_job_that_is_killed_has_told_its_findings_and_gaps(warm, script, tmp_path):
    job = """
    import os, torch
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Softmax(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    print(open("findings.json").read())
    for step in range(8):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.ones(3, 2)), torch.tensor([0, 1, 1])).backward()
        optimizer.step()
    from tb_debugger_plugin.launch.attachment import Attachment
    Attachment.current.session.cannot_see("any", "A gap.")
    os.kill(os.getpid(), 9)
    """
    (tmp_path / "findings.json").write_text("an earlier run's")
    process = warm("torch", "tb-debugger", "check", "--findings=findings.json", script(job))
    assert json.loads(process.finish(-signal.SIGKILL))["findings"] == []
    written = json.loads((tmp_path / "findings.json").read_text())
    assert [each["rule"] for each in written["findings"]] == ["double-softmax"]
    assert written["unfinished"] and written["gaps"] == ["A gap."] and "finding double-softmax" in process.stderr


def test_a_finding_that_comes_and_goes_does_not_flood_the_log_which_ends_right(capfd):
    findings, finding = Findings(Publisher()), Finding("dead_relu", "fc", "Dead.", 3, None, Breakpoint("fc"))
    for _ in range(20):
        findings.add(finding)
        findings.tell()
        findings.withdraw(finding.key)
        findings.tell()
    findings.sum_up()
    said = re.findall(r"finding dead-relu,? (seen|no longer holds for fc)", capfd.readouterr().err)
    assert said == ["seen", "no longer holds for fc"] * 2


@pytest.mark.parametrize(
    ("ending", "status", "last_words"),
    [
        ("sys.exit(75)", 75, "trained on past 1 fault; the script then ended with a status of its own."),
        ("1 / 0", 1, "trained on past 1 fault; the script then ended with a status of its own."),
        ("sys.exit(0)", 3, "trained on past 1 fault."),
        ("train('s' * 10)", 3, "stopped after 11 faults."),
    ],
)
def test_after_a_skipped_fault_a_failing_status_is_the_scripts(warm, script, ending, status, last_words):
    process = warm("torch", "tb-debugger", "check", "--on-fault=skip", script(LOOP, "train('.s.')", ending))
    process.finish(status)
    assert process.stderr.endswith(f"{last_words}\n")


def test_names_that_are_not_utf8_lose_neither_a_stop_nor_a_recording(warm, script, start_tensorboard, tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    (tmp_path / odd).mkdir()
    ending = """
    model = torch.nn.Sequential()
    model.add_module(sys.argv[1], torch.nn.Linear(2, 1))
    optimizer, files = torch.optim.SGD(model.parameters(), 0.1), {sys.argv[1]: sys.argv[1]}
    os.chdir(sys.argv[1])
    train("....")
    raise ValueError(f"cannot decode {sys.argv[1]}")
    """
    job = script(re.sub("\n(model|optimizer) = .*", "", LOOP), ending, name=f"{odd}/t.py")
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


REFUSING = """
import errno, sys
from tb_debugger_plugin import cli
def refuse(event, _, refused=sys.argv.pop(1)):
    if event == refused:
        raise OSError(errno.ENOSYS, "Function not implemented")
sys.addaudithook(refuse)
sys.exit(cli.main())
"""


def test_a_mount_that_cannot_chmod_gets_its_stops(warm, script, tmp_path):
    warm("torch", "python", "-c", REFUSING, "os.chmod", *OVERNIGHT[1:], script(LOOP, "train('.s.')")).finish(3)
    assert tbdbg.load(tmp_path / "stops").report["step"] == 1


def test_a_mount_that_cannot_rename_is_refused_at_the_start_for_stops_and_still_gets_a_report(warm, script, tmp_path):
    job, command = script(LOOP, "print('ran')\ntrain('.s.')"), ("torch", "python", "-c", REFUSING, "os.rename")
    for words in (OVERNIGHT[1:], ["record", "--out=run"]):
        process = warm(*command, *words, job)
        assert process.finish(2) == "" and "can rename" in process.stderr
    warm(*command, "check", "--report=report.json", job).finish(3)
    assert json.loads((tmp_path / "report.json").read_text())["step"] == 1
    assert {each.name for each in tmp_path.iterdir()} == {job.name, "report.json", "report.npz"}


def test_flags_mean_what_people_type_and_the_log_is_plain_and_true(warm, script, tmp_path):
    job = """
    import torch
    model, data = torch.nn.Sequential(), torch.rand(1000, 1000)
    model.add_module("fc\\x1b[2J\\x9b", torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model[0].weight.data.fill_(3e38)
    model(torch.ones(3, 2)).sum().backward()
    optimizer.step()
    """
    flags = "--break-on=nonfinite", "--break-on=exception", "--report=~/r.json", "--findings=~/f.json", "--save=~/s"
    (home := tmp_path / "home").mkdir()
    process = warm("torch", "tb-debugger", "check", *flags, script(job), env={"HOME": str(home)})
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
