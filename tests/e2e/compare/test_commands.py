"""`record` and `diff` as commands: what they keep, what they print, and what they refuse."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from support.compared_jobs import JOBS, VARIANTS, edited, line_named
from support.flavours import FLAVOURS, expected
from support.harness import BIN, PROGRAMS, free_port

from tb_debugger_plugin.comparison.steps import steps_of
from tb_debugger_plugin.saved.runs import open_run

FIXTURES = Path(__file__).parents[2] / "fixtures"
LARGE = PROGRAMS / "pytorch" / "compared_large.py"


@pytest.mark.parametrize("flavour", FLAVOURS.values(), ids=FLAVOURS)
def test_a_range_of_steps_has_the_programs_own_numbers_in_execution_order(record, flavour):
    recording = record(flavour.framework, program=flavour.path, steps="2:4")
    assert "losses" not in recording.process.stdout  # The script was ended.
    steps, (rows, _) = steps_of(open_run(recording.folder)), expected()
    assert [each.number for each in steps] == [2, 3]
    for step in steps:
        (tensors,) = step.passes
        found = {(each.entry.role, each.name): each for each in tensors}
        wanted = {
            ("input", "input"): rows[step.number]["input"],
            ("output", "hidden"): rows[step.number]["hidden"],
            ("loss", "loss"): rows[step.number]["loss"],
            ("output_gradient", "hidden.grad"): rows[step.number]["hidden.grad"],
            ("weight_gradient", f"{flavour.weight}.grad"): flavour.oriented(rows[step.number]["weight.grad"]),
            ("updated_weight", flavour.weight): flavour.oriented(rows[step.number + 1]["weight"]),
        }
        assert [key for key in found if key in wanted] == list(wanted)
        for key, numbers in wanted.items():
            np.testing.assert_allclose(found[key].numbers().sample, np.ravel(numbers), rtol=2e-4, atol=1e-6)
        start = flavour.oriented(rows[step.number]["weight"])
        np.testing.assert_allclose(step.state[flavour.weight].numbers().sample, start.ravel(), rtol=2e-4)
        line = found["output", "hidden"].entry.line
        assert line.line == line_named(Path(line.file), "hidden")


def test_recorded_steps_compute_what_they_do_without_the_debugger(baseline, warm):
    plain = warm("torch", JOBS["torch"]).finish().splitlines()
    assert baseline("torch").process.stdout.splitlines() == plain[:3]


def test_the_commands_run_from_cold_interpreters_and_say_what_else_differs(spawn, warm, script, tmp_path):
    before = JOBS["torch"].read_text()
    after = edited(JOBS["torch"], "eps=options.eps", "eps=1e-6")
    for name, source in [("before", before), ("after", after)]:
        (tmp_path / name).mkdir()
        script(source, name=f"{name}/train.py")
    warm("torch", "tb-debugger", "record", "--out", "runs/before", "before/train.py").finish()
    spawn(BIN / "tb-debugger", "record", "--out", "runs/after", "after/train.py", "--note", "a b").finish()
    header = tmp_path / "runs/before/run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"versions": {"torch": "1.0\x1b[2J"}}))
    printed = spawn(BIN / "tb-debugger", "diff", "--report=diff.json", "runs/before", "runs/after").finish(3)
    line = line_named(JOBS["torch"], "norm")
    first = {"step": 0, "phase": "forward", "tensor": "norm", "file": str(tmp_path / "after/train.py"), "line": line}
    assert json.loads((tmp_path / "diff.json").read_text()).items() >= {"format": 1, "first": first}.items()
    assert (
        f"before/train.py:{line}:  x = self.norm(x)" in printed
        and f"after/train.py:{line}:  x = self.norm(x)" in printed
    )
    assert "B  after/train.py --note 'a b'" in printed and r"torch: 1.0\x1b[2J in A, 2." in printed
    assert any(each.startswith("  +") and "eps=1e-6" in each for each in printed.splitlines())


def test_one_changed_element_of_a_large_tensor_is_found_and_the_recording_stays_small(baseline, record, diff):
    plain = baseline("torch", program=LARGE)
    assert sum(each.stat().st_size for each in plain.folder.iterdir()) < 700 * 1000 * 4 * 1.5
    answer = diff(plain, record("torch", "weight", program=LARGE))
    assert answer.where == (0, "initial", "0.weight") and "most likely at [333, 444]" in answer.text
    answer = diff(plain, record("torch", "input", program=LARGE))
    assert answer.where == (1, "input", "input") and "most likely at [57, 1]" in answer.text


def test_a_large_weight_that_starts_at_zero_in_one_run_is_a_difference(record, diff):
    """The sums put the error of this one a little above 1, which is also where an unrelated weight's lies."""
    plain, zeroed = (record("torch", *each, program=LARGE, steps="1") for each in ([], ["zeroed_weight"]))
    for a, b in ((plain, zeroed), (zeroed, plain)):
        answer = diff(a, b)
        assert answer.where == (0, "initial", "0.weight") and "another seed" not in answer.text
        assert answer.report["details"]["error"] > 1


def test_a_script_that_fails_keeps_its_status_and_what_it_had_done(variant, baseline, diff):
    recording = variant("failing", status=1)
    assert "recorded steps 0 to 1" in recording.process.stderr and "The script failed there" in recording.process.stderr
    answer = diff(baseline("torch"), recording)
    assert answer.status == 0 and "B ends in the middle of step 1" in answer.text


def test_a_recording_ends_when_its_budget_is_used_up(baseline, record, diff):
    recording = record("torch", "small_budget", program=LARGE, steps="8")
    assert "The budget for a recording is used up." in recording.process.stderr
    assert open_run(recording.folder).header.steps == 2
    assert diff(recording, baseline("torch", program=LARGE)).report["identical"]


@pytest.mark.parametrize(
    ("source", "steps", "words"),
    [("print(1)", "3", "ran no training step"), (JOBS["torch"], "20:22", "ended after 8 steps, before step 20")],
    ids=["no training", "too few steps"],
)
def test_a_script_with_nothing_to_record_ends_with_2(script, record, source, steps, words):
    recording = record("torch", program=script(source), steps=steps, status=2)
    assert words in recording.process.stderr and not recording.folder.exists()


def test_a_full_disk_ends_with_2_and_leaves_no_recording(record):
    recording = record("torch", "full_disk", program=LARGE, status=2)
    assert "cannot write the recording" in recording.process.stderr and not list(recording.folder.iterdir())


def test_the_scripts_own_requests_do_not_disturb_a_recording(variant, baseline, diff):
    answer = diff(baseline("torch"), variant("own_requests", f"--address=localhost:{free_port()}"))
    assert answer.report["identical"] and "steps 0 to 2." in answer.text and "block checks nothing" in answer.text


def test_a_killed_recording_is_unfinished_and_can_be_made_again(warm, diff, baseline, tmp_path):
    warm("torch", "tb-debugger", "record", "--out=run", VARIANTS, "killed").finish(-signal.SIGKILL)
    answer = diff(baseline("torch"), tmp_path / "run")
    assert answer.status == 2 and "is unfinished" in answer.text
    warm("torch", "tb-debugger", "record", "--out=run", JOBS["torch"]).finish()
    assert diff(baseline("torch"), tmp_path / "run").status == 0


def test_bad_arguments_are_refused_before_the_script_runs(warm, script, baseline):
    path, kept = script("print('ran')"), baseline("torch").folder
    for arguments, words in [
        (["record", "--out=new", "--steps=0", path], "from 1 up"),
        (["record", "--out=new", "--steps=5:3", path], "such as 100:103"),
        (["record", "--out", path, path], "is not a folder"),
        (["record", "--out", kept, path], "holds a recording already"),
        (["diff", "--tolerance=nan", kept, kept], "from 0 up"),
    ]:
        process = warm("torch", "tb-debugger", *arguments)
        assert process.finish(2) == "" and words in process.stderr


def _cut(path):
    path.write_bytes(path.read_bytes()[:-9])


DAMAGE = {
    "does not exist": shutil.rmtree,
    "holds no recording": lambda folder: [each.unlink() for each in folder.iterdir()],
    "safetensors is cut short": lambda folder: _cut(folder / "tensors-00000.safetensors"),
    "contents.json is cut short": lambda folder: _cut(folder / "contents.json"),
    "run.json cannot be read": lambda folder: _cut(folder / "run.json"),
    "run.json is missing": lambda folder: (folder / "run.json").unlink(),
    "upgrade tb_debugger_plugin": lambda folder: (folder / "run.json").write_text('{"format": 2}'),
    "is a saved stop": lambda folder: (folder / "stop.json").touch(),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_recording_that_cannot_be_read_ends_with_2_and_no_report(diff, tmp_path, words):
    DAMAGE[words](shutil.copytree(FIXTURES / "run-format-1" / "before", tmp_path / "damaged"))
    answer = diff(FIXTURES / "run-format-1" / "after", tmp_path / "damaged")
    assert (answer.status, answer.report) == (2, {}) and words in answer.text and "damaged" in answer.text


def test_recordings_with_nothing_in_common_end_with_2(baseline, record, diff):
    for other, words in [
        (baseline("torch", program=LARGE), "has a match"),
        (record("torch", steps="5:7"), "steps 5 to 6"),
    ]:
        answer = diff(baseline("torch"), other)
        assert answer.status == 2 and "have nothing in common" in answer.text and words in answer.text


def test_recordings_of_format_1_still_open_and_match_new_ones(script, diff, record):
    """The fixtures are what `record` wrote, with neutral paths and platform. They must never be written again."""
    before, after = FIXTURES / "run-format-1" / "before", FIXTURES / "run-format-1" / "after"
    answer = diff(before, after)
    assert answer.where == (0, "initial", "0.weight") and "most likely at [100, 24]" in answer.text
    source = "\n".join(*open_run(before).contents.sources.values())
    assert diff(before, record("torch", program=script(source), steps="1")).status == 0


def test_each_rank_of_a_job_has_a_recording_of_its_own(warm, diff, tmp_path):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    command = "tb-debugger", "record", "--out=job", VARIANTS, "ranks"
    for rank in [warm("torch", *command, env={**meeting, "RANK": rank}) for rank in "01"]:
        rank.finish()
    assert diff(tmp_path / "job", tmp_path / "job/rank-1").where == (0, "input", "input")
