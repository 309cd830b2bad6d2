"""`tb-debugger doctor` as a command: when it examines, how it ends a script, and what it exits with."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
from support.harness import PROGRAMS
from support.torchrun import torchrun

from tb_debugger_plugin import cli

PATIENTS = PROGRAMS / "pytorch" / "doctors_patients.py"


@pytest.fixture
def doctor(warm, tmp_path):
    def run(case, status, steps=6):
        flags = ["--steps", steps] if steps else []
        process = warm("torch", "tb-debugger", "doctor", *flags, "--findings", "found.json", PATIENTS, case)
        printed = process.finish(status).splitlines()
        found = json.loads((tmp_path / "found.json").read_text())
        assert "unfinished" not in found and "\x1b" not in process.stderr
        assert (tmp_path / "tb-debugger-report.json").exists() == (status == 3)
        findings = {each["rule"]: each for each in found["findings"]}
        return SimpleNamespace(printed=printed, text=" ".join(process.stderr.split()), findings=findings)

    return run


def test_a_healthy_script_is_ended_after_twenty_updates(doctor):
    run = doctor("healthy", 0, steps=None)
    assert run.printed == [*map(str, range(20)), "cleaned up"] and run.findings == {}
    assert re.findall(r"update (\d+) of 20: running the experiments", run.text) == ["3", "20"]
    passed = run.text.partition("no finding in 20 updates. ✓ Passed")[2].partition("? Not examined")[0]
    assert "mixes-examples" in passed and "stale-gradients" in passed
    assert "sees-future" not in passed and "dead-relu" not in passed and "spike" not in passed


def test_a_finding_is_printed_once_with_its_line_and_its_remedy(doctor):
    run = doctor("never_zeroed", 4, steps=20)
    finding = run.findings["stale-gradients"]
    assert run.text.count("stale-gradients") == 1 and f"Remedy: {finding['remedy']}" in run.text
    assert f"doctors_patients.py:{finding['line']} optimizer.step() # update" in run.text
    assert "in 6 updates. The script ended there." in run.text and "give --steps 6." in run.text


@pytest.mark.parametrize("case", ["leak_behind_zeros", "leak_that_goes", "gan"])
def test_a_leak_in_any_examined_pass_is_found(doctor, case):
    run = doctor(case, 4)
    assert "# softmax" in run.text and "mixes-examples" in run.findings and run.text.count("mixes-examples") == 1
    assert "in 6 updates" in run.text


def test_neither_a_part_of_a_batch_nor_a_skipped_update_counts(doctor):
    printed = doctor("accumulating_with_overflows", 0, steps=3).printed
    assert printed[0] == "skipped" and printed.count("applied") == 3


def test_a_script_that_ends_ahead_of_the_experiments_is_told_how_to_have_them(doctor):
    assert "The experiments never ran. To run them, give --steps 2." in doctor("two_steps", 2, steps=None).text
    assert "✓ Passed mixes-examples" in doctor("two_steps", 0, steps=2).text


def test_a_script_that_trains_nothing_passes_nothing(doctor):
    text = doctor("only_predicts", 2).text
    assert "the model was not examined" in text and "Passed" not in text


def test_a_fault_has_its_report_and_the_findings_that_came_before(doctor):
    run = doctor("divides_by_zero", 3, steps=20)
    assert "# loss" in run.text and "ahead of the fault. ✗ stale-gradients" in run.text and "Passed" not in run.text


def test_a_script_that_raises_keeps_its_traceback_and_its_status(doctor):
    text = doctor("raises", 1).text
    assert "ValueError: no such file" in text and "no finding in 4 updates. The script failed there." in text


@pytest.mark.parametrize("case", ["swallows_everything", "on_a_thread"])
def test_a_script_that_is_hard_to_end_is_ended(doctor, case):
    assert doctor(case, 0).text.count("no finding in 6 updates") == 1


def test_ranks_end_together_with_one_checklist_of_all_their_findings(warm, tmp_path):
    job = torchrun(warm, "doctor", "--steps", 4, PATIENTS, "ranks")
    printed = job.finish(1)  # That is torchrun's status if any rank's is not 0.
    assert [printed.count(f"rank {rank} step") for rank in (0, 1)] == [4, 4]
    assert job.stderr.count("tb-debugger doctor:") == job.stderr.count("✗ mixes-examples") == 1
    assert "exitcode: 4" in job.stderr and list(tmp_path.glob("*tb-debugger*")) == []


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--steps", "0", PATIENTS], "must be a number of updates from 1 up, not '0'"),
        (["--steps", "3:5", PATIENTS], "must be a number of updates from 1 up, not '3:5'"),
        (["--findings", "tb-debugger-report.json", PATIENTS], "is for a fault's report"),
        (["--findings", "no/such.json", PATIENTS], "must name a file in a folder that exists"),
        ([], "give a script to run"),
    ],
)
def test_bad_options_are_refused(monkeypatch, capsys, words, complaint):
    monkeypatch.setattr(sys, "argv", ["tb-debugger", "doctor", *map(str, words)])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert complaint in capsys.readouterr().err


def test_the_ranks_that_lightning_starts_get_the_same_options(tmp_path):
    options, _ = cli._parse(["doctor", "--steps", "7", "--findings", str(tmp_path / "found.json"), str(PATIENTS)])
    assert cli._flags_for_ranks(options) == ["--steps=7", f"--findings={tmp_path / 'found.json'}"]
