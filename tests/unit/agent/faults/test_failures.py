"""A failure in telling of a fault or a finding costs only that telling."""

import errno
import json

import numpy as np
import pytest
from support.least_squares import LeastSquares

from tb_debugger_plugin.agent import contract
from tb_debugger_plugin.agent.faults.response import FaultExit

AGENT = "tb_debugger_plugin.agent"
NAN_STEPS, SPIKE_STEP = (16, 110), 100
OF_EXPLAINING = [
    "support.least_squares.LeastSquares.find_origin",
    f"{AGENT}.faults.policy.diagnose",
    "support.least_squares.LeastSquares.replay_pass",
    "support.least_squares.Pass.run",
    f"{AGENT}.health.history.History.first_departure",
]
OF_TELLING = [
    f"{AGENT}.faults.spikes.detector.kept_batch",
    f"{AGENT}.stops.run_control.RunControl.stop_at",
    f"{AGENT}.stops.run_control.RunControl.show_without_pausing",
    f"{AGENT}.stops.run_control.RunControl.save",
    f"{AGENT}.faults.report.as_text",
    f"{AGENT}.faults.report.as_data",
    f"{AGENT}.faults.report_file.ReportFile.add",
    f"{AGENT}.faults.report_file.ReportFile.refresh",
]
OF_HEALTH = [
    f"{AGENT}.health.sampler.scale_of",
    f"{AGENT}.health.sampler.HealthSampler._before",
    f"{AGENT}.health.sampler.HealthSampler._gradient",
    f"{AGENT}.health.rules.exploding",
    f"{AGENT}.health.history.History.add",
]
ERRORS = [MemoryError(), RecursionError("too deep"), RuntimeError("CUDA error: out of memory\nand so on")]


@pytest.fixture(autouse=True)
def without_uname(monkeypatch):
    monkeypatch.setattr("platform.platform", lambda: "Linux")  # A saved stop asks for it, and it starts a process.


def plant(monkeypatch, target, error):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(target, fail)


def with_faults(job, nan_steps=NAN_STEPS):
    def batch_at(step):
        if step in nan_steps:
            x, y = job.batch()
            return x * np.nan, y
        return job.batch(offset=1e4) if step == SPIKE_STEP else None

    return job.train(120, batch_at)


def test_a_skipped_nan_in_a_sampled_step_leaves_the_next_spike_its_explanation(capfd):
    for nan_step in (3, 8, 16):
        assert with_faults(LeastSquares(), [nan_step]).skipped == [nan_step, SPIKE_STEP]
        text = capfd.readouterr().err
        assert "It is the data" in text and "debugger failed" not in text


@pytest.mark.parametrize(("place", "target"), list(enumerate([*OF_EXPLAINING, *OF_TELLING, *OF_HEALTH])))
def test_each_fault_is_still_reported_and_skipped(monkeypatch, capfd, tmp_path, place, target):
    plant(monkeypatch, target, error := ERRORS[place % len(ERRORS)])
    saves = target.endswith(("find_origin", "replay_pass", "stop_at", "save", "refresh"))  # That is the slow part.
    job = with_faults(LeastSquares(report=tmp_path / "report.json", save=tmp_path / "stops" if saves else None))
    text = capfd.readouterr().err
    assert job.skipped == [16, 100, 110] and not job.session.error_boundary.error
    assert all(f"at step {step}" in text for step in job.skipped)
    assert text.count(f"goes on checking. {type(error).__name__}") == 1
    assert (f"could not explain it: {type(error).__name__}" in text) == (target in OF_EXPLAINING)
    assert bool(job.session.program.findings.gaps) == (target in OF_HEALTH)
    assert not job.session.program.findings.standing, "Half a sample shows no symptom."
    if not target.endswith("ReportFile.add"):
        assert json.loads((tmp_path / "report.json").read_text())["step"] == 110
    assert len(list(tmp_path.glob("stops/*"))) == (3 if saves and not target.endswith("save") else 0)


@pytest.mark.parametrize("target", [*OF_EXPLAINING[:2], *OF_TELLING[1:]])
def test_the_program_is_still_ended_before_the_update(monkeypatch, capfd, tmp_path, target):
    plant(monkeypatch, target, OSError(errno.ENOSPC, "No space left on device"))
    job = LeastSquares(on_fault="exit", report=tmp_path / "report.json", save=tmp_path / "stops")
    with pytest.raises(FaultExit, match="3"):
        with_faults(job)
    assert job.step == 16 and np.isfinite(job.weight).all() and job.session.faults.responder.has_exited
    assert "at step 16" in (text := capfd.readouterr().err) and "No space left on device" in text


def test_an_error_in_a_hook_during_a_replay_costs_the_origin_and_a_later_one_detaches(capfd):
    job = LeastSquares()
    find_origin = job.find_origin

    def hook():
        with job.session.error_boundary:
            raise MemoryError

    job.find_origin = lambda suspect: hook() or find_origin(suspect)
    assert with_faults(job).skipped == [16, 100, 110] and not job.session.error_boundary.error
    assert "NaN or Inf born in an unknown op (backward) at step 16" in capfd.readouterr().err
    hook()
    assert job.session.error_boundary.error


def test_a_stop_that_cannot_be_shown_is_printed_and_skipped(monkeypatch, capfd):
    plant(monkeypatch, f"{AGENT}.stops.run_control.RunControl.pause_at", MemoryError())
    monkeypatch.setattr(f"{AGENT}.setup.Setup.can_pause", True)
    assert with_faults(LeastSquares(on_fault="pause")).skipped == [16, 100, 110]
    assert "The stop cannot be shown, so the update is skipped" in capfd.readouterr().err


def test_findings_are_still_made(monkeypatch, capfd):
    plant(monkeypatch, f"{AGENT}.faults.report.finding_as_text", MemoryError())
    plant(monkeypatch, OF_EXPLAINING[0], MemoryError())
    job = LeastSquares(break_on=["nonfinite"]).train(5)
    job.session.program.findings.set_listener(lambda: 1 / 0)
    job.session.faults.nonfinite_seen(job, contract.Suspect("value", "a metric", np.nan), site=1)
    assert with_faults(job).skipped == [16, 110] and not job.session.error_boundary.error
    text = capfd.readouterr().err
    assert "It reached a metric" in text and "finding at step 100: The loss jumped" in text


def test_an_exception_that_cannot_be_explained_is_still_a_fault(capfd):
    session = LeastSquares(break_on=["exception"], on_fault="exit").train(2).session
    session.program_ended(KeyError("label"), diagnose=lambda error: 1 / 0, is_final=True)
    assert session.faults.responder.has_died and not session.error_boundary.error
    assert "could not explain it: ZeroDivisionError" in capfd.readouterr().err
