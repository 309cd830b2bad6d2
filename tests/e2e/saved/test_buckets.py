"""Stops, reports, findings and recordings in a mounted bucket, and the refusal of a bucket's URL."""

import json
import zipfile

import numpy as np
import pytest
from support.harness import PROGRAMS

import tb_debugger_plugin as tbdbg

BUCKET = PROGRAMS / "plain" / "on_a_bucket.py"
# It takes a letter for each step: "." is healthy, "s" has a NaN from sqrt, and "l" one from log.
LOOP = PROGRAMS / "pytorch" / "evidence_loop.py"
OVERNIGHT = "check", "--on-fault=skip", "--save=stops", "--report=report.json", "--findings=findings.json", LOOP
SIZES_FOLLOW_DATA = 8  # A zip file's writer sets this flag if it does not go back.


def steps_in(folder):
    return sorted(tbdbg.load(each).report["step"] for each in folder.iterdir())


def test_a_bucket_that_deletes_holds_what_a_disk_would(warm, tmp_path):
    (tmp_path / "report.json").write_text("an earlier run's")
    warm("torch", BUCKET, "delete", *OVERNIGHT, "s." * 5).finish(3)
    report = json.loads((tmp_path / "report.json").read_text())
    assert steps_in(tmp_path / "stops") == [0, 4, 6, 8] and tbdbg.load(report["saved"]).report["step"] == 8
    assert np.load(tmp_path / "report.npz")["input0"].min() < 0
    assert all(each.flag_bits & SIZES_FOLLOW_DATA for each in zipfile.ZipFile(tmp_path / "report.npz").infolist())
    assert "unfinished" not in json.loads((tmp_path / "findings.json").read_text())
    assert {each.name for each in tmp_path.iterdir()} == {"stops", "report.json", "report.npz", "findings.json"}


def test_a_bucket_that_keeps_every_file_gets_numbered_reports_and_only_so_many_stops(warm, tmp_path):
    (tmp_path / "report.json").write_text("an earlier run's")
    process = warm("torch", BUCKET, "keep", *OVERNIGHT, "s." * 11 + "l.")
    process.finish(3)
    assert "report.2.json, since" in process.stderr and process.stderr.count("nothing can be removed") == 1
    assert [json.loads((tmp_path / f"report.{each}.json").read_text())["step"] for each in (2, 13)] == [0, 22]
    assert steps_in(tmp_path / "stops") == [*range(0, 20, 2), 22]
    assert "unfinished" not in json.loads((tmp_path / "findings.json").read_text())


def test_a_run_is_recorded_in_a_bucket(warm):
    warm("torch", BUCKET, "keep", "record", "--out=run", LOOP, "....").finish()
    assert "identical" in warm("torch", BUCKET, "keep", "diff", "run", "run").finish()


@pytest.mark.parametrize(
    "words",
    [
        ["check", "--report=gs://bucket/r.json", LOOP],
        ["check", "--findings=gs://bucket/f.json", LOOP],
        ["check", "--save=gs:/bucket/stops", LOOP],
        ["record", "--out=s3://bucket/run", LOOP],
        ["diff", "s3://bucket/a", "s3://bucket/b"],
        ["open", "gs://bucket/stops"],
    ],
    ids=lambda words: words[1].partition(":")[0],
)
def test_a_url_is_refused_as_one(warm, tmp_path, words):
    process = warm("torch", "tb-debugger", *words)
    assert process.finish(2) == "" and "is a URL" in process.stderr and not list(tmp_path.iterdir())
