"""A step with hooks that the debugger does not understand is watched, and neither run again nor skipped."""

import shutil

import pytest
from support.harness import PROGRAMS

SKIP = "--on-fault=skip", "--break-on=nonfinite"


@pytest.fixture
def job(tmp_path):
    """The program, away from its library, and the environment in which that counts as installed."""
    (libraries := tmp_path / "site-packages").mkdir()
    shutil.copy(PROGRAMS / "pytorch" / "bucketing.py", libraries)
    program = tmp_path / "train.py"
    source = (PROGRAMS / "pytorch" / "under_a_library.py").read_text()
    program.write_text(source.replace("import sys\n", f"import sys; sys.path.append({str(libraries)!r})\n"))
    return program


@pytest.mark.parametrize("library", ["engine", "engine_on_node"])
def test_an_engine_that_takes_the_gradients_is_left_to_itself(checked, warm, job, library):
    run = checked("torch", job, library, flags=SKIP, status=3)
    assert run.printed == warm("torch", job, library).finish()
    assert (run.report["step"], run.findings["unused-nonfinite"]["step"]) == (3, 2)
    assert "cannot be skipped: bucketing takes the gradients" in run.report["caveat"]
    assert run.report["origin"]["source"].endswith("# origin")
    assert "--trace-ops" in run.report["caveat"] and "is skipped" not in run.text
    assert [each.partition(" in hooks")[0] for each in run.gaps] == ["bucketing takes the gradients"]


def test_a_library_that_only_looks_is_run_again_only_if_the_program_ends(checked, job, tmp_path):
    run = checked("torch", job, "monitor", flags=SKIP, status=3)
    assert len((tmp_path / "monitor.log").read_text().split()) == 12
    assert "hooks of bucketing" in run.report["caveat"] and "The update is skipped" in run.text and not run.gaps
    origin = checked("torch", job, "monitor", status=3).report["origin"]
    assert origin["source"].endswith("# origin")


def test_a_loss_that_is_emptied_and_handed_to_autograds_engine_is_checked_as_it_was_computed(checked, job):
    report = checked("torch", job, "pipeline", status=3).report
    assert (report["step"], report["reached"]) == (3, "loss")
    assert report["origin"]["source"].endswith("# origin")
