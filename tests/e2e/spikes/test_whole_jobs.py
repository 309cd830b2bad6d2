"""Ordinary jobs of many kinds raise nothing, and their broken kin stop at the right step."""

import pytest
from healthy_jobs import HEALTHY
from spiking_jobs import SPIKING

FLAGS = ["--strict", "--break-on", "nonfinite,spike"]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_raises_nothing(checked, name):
    run = checked(*HEALTHY[name], flags=FLAGS)
    assert (run.findings, run.gaps) == ({}, [])
    assert "no spike; no NaN or Inf reached" in run.text


@pytest.mark.parametrize("name", SPIKING)
def test_a_broken_job_stops_at_its_spike(checked, name):
    framework, source, first, last = SPIKING[name]
    report = checked(framework, source, flags=FLAGS, status=3).report
    assert report["kind"] == "spike" and first <= report["step"] <= last
