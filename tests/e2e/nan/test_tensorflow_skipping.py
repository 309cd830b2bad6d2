"""A skipped update leaves TensorFlow's variables and pipelines as if its batch had never come."""

import json

import pytest
from support.harness import PROGRAMS, free_port

SKIPPED = PROGRAMS / "tensorflow" / "skipped_updates.py"
MULTI_WORKER = PROGRAMS / "tensorflow" / "multi_worker.py"
SKIP = ["--on-fault=skip"]


@pytest.mark.parametrize("ways", ["with_an_optimizer", "with_none"])
def test_weights_slots_and_averages_are_those_of_a_run_without_the_bad_batch(checked, ways):
    run = checked("tensorflow", SKIPPED, ways, flags=SKIP, status=3)
    is_same = json.loads(run.printed)
    assert is_same == dict.fromkeys(is_same, True)
    assert run.text.count("The update is skipped") == len(is_same)


def test_finding_an_origin_runs_no_python_of_a_pipeline_and_moves_no_seed_or_variable(checked, warm):
    run = checked("tensorflow", SKIPPED, "with_state_in_the_data", flags=SKIP, status=3)
    assert run.printed == warm("tensorflow", SKIPPED, "with_state_in_the_data").finish()
    assert "born in Log" in run.text and "The pipeline was not run again" in run.text
    assert "going through its dataset again" in run.text


@pytest.mark.parametrize(
    ("way", "debugged", "reason"), [("eager", (0, 1), "cannot agree"), ("graph", (1,), "not every rank")]
)
def test_workers_that_cannot_agree_skip_nothing_and_say_so(warm, tmp_path, way, debugged, reason):
    cluster = {"worker": [f"localhost:{free_port()}" for _ in range(2)]}
    workers = []
    for rank in (0, 1):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
        command = ["tb-debugger", "run", "--no-wait", f"--address=127.0.0.1:{free_port()}", "--break-on=nonfinite"]
        workers.append(warm("tensorflow", *command * (rank in debugged), MULTI_WORKER, way, env={"TF_CONFIG": config}))
    for each in workers:
        each.finish()
    assert (tmp_path / "weights0.json").read_text() == (tmp_path / "weights1.json").read_text()
    assert reason in workers[1].stderr and "update is skipped" not in workers[1].stderr
