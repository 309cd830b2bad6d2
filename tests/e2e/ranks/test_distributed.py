"""Two real processes on each framework's own engine."""

import json
from importlib.metadata import version

import pytest
from support.harness import PROGRAMS, free_port
from support.torchrun import torchrun

import tb_debugger_plugin as tbdbg

DDP = PROGRAMS / "pytorch" / "ddp.py"
FSDP = PROGRAMS / "pytorch" / "fsdp.py"
PIPELINE = PROGRAMS / "pytorch" / "pipeline.py"
LIGHTNING = PROGRAMS / "pytorch" / "ddp_lightning.py"
MULTI_WORKER = PROGRAMS / "tensorflow" / "multi_worker.py"
CAN_RESET_FSDP = not version("torch").startswith("2.7.")


@pytest.fixture
def workers(warm):
    def start(*command):
        cluster = {"worker": [f"localhost:{free_port()}" for _ in range(2)]}
        configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}}) for rank in (0, 1)]
        return [warm("tensorflow", "tb-debugger", *command, env={"TF_CONFIG": config}) for config in configs]

    return start


def assert_weights_are_clean_and_equal(tmp_path):
    first, second = ((tmp_path / f"weights{rank}.json").read_text() for rank in (0, 1))
    assert first == second and "NaN" not in first and "Infinity" not in first


def assert_one_report(tmp_path, path, stderr):
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["step"], report["origin"]["rank"]) == (3, 1)
    assert path.read_text().splitlines()[report["origin"]["line"] - 1].endswith("# origin")
    assert stderr.count("born in") == 1
    assert not list(tmp_path.glob(".report*"))


def both_paused(board, step):
    def ranks(state):
        paused = {row["rank"]: row for row in state["programs"] if (row["status"], row["step"]) == ("paused", step)}
        return paused if paused.keys() == {0, 1} else None

    return board.wait(ranks)


def drive_two_ranks(board, tensor):
    ranks = both_paused(board, 0)
    assert ranks[0]["job"] == ranks[1]["job"]
    board.program = ranks[0]["id"]
    board.next_stop()
    assert any("times out" in notice for notice in board.state()["program"]["notices"])
    board.break_at(tensor, condition="step == 1")
    board.go("continue")
    both_paused(board, 1)
    board.command("until_nonfinite")
    ranks = both_paused(board, 3)
    assert [ranks[rank]["has_origin"] for rank in (0, 1)] == [False, True]
    board.program = ranks[1]["id"]
    assert board.source_line(board.state()["program"]["stop"]["stack"]).endswith("# origin")
    board.command("continue", skip_update=True)


def test_ddp_ranks_stop_and_go_together_and_all_skip_the_bad_update(board, warm, tmp_path):
    job = torchrun(warm, "run", "--address", board.address, DDP)
    drive_two_ranks(board, "0")
    job.finish()
    assert_weights_are_clean_and_equal(tmp_path)


def test_check_under_torchrun_writes_one_report_and_ends_the_job(warm, tmp_path):
    job = torchrun(warm, "check", "--report=report.json", DDP, forks=False)
    job.finish(1)
    assert_one_report(tmp_path, DDP, job.stderr)
    assert_weights_are_clean_and_equal(tmp_path)


def test_a_loss_that_is_bad_on_one_rank_alone_stops_the_update_on_all(warm, tmp_path):
    job = torchrun(warm, "check", "--report=report.json", DDP, "--finite-gradients")
    job.finish(1)
    assert_one_report(tmp_path, DDP, job.stderr)
    assert_weights_are_clean_and_equal(tmp_path)


@pytest.mark.parametrize("meeting", ["tcp://127.0.0.1:{port}", "file://{folder}/meeting"])
def test_ranks_with_no_master_addr_and_no_common_parent_are_one_job_as_under_srun(board, warm, tmp_path, meeting):
    place = meeting.format(port=free_port(), folder=tmp_path)
    command = "tb-debugger", "run", "--address", board.address, DDP, "--meeting", place
    ranks = [warm("torch", *command, env={"SLURM_PROCID": rank}) for rank in "01"]
    drive_two_ranks(board, "0")
    for rank in ranks:
        rank.finish()
    assert_weights_are_clean_and_equal(tmp_path)


@pytest.mark.parametrize(("schedule", "parts"), [("ScheduleGPipe", 1), ("ScheduleInterleavedZeroBubble", 2)])
def test_a_healthy_pipeline_is_not_stopped_by_what_it_computes_to_learn_its_shapes(warm, schedule, parts):
    if parts > 1 and version("torch").startswith("2.7."):
        pytest.skip("PyTorch 2.7 deadlocks in this schedule over Gloo, without the debugger too")
    job = torchrun(warm, "check", "--strict", PIPELINE, "--schedule", schedule, "--parts", parts)
    job.finish()
    assert job.stderr.count("checked 4 updates: no NaN or Inf reached") == 2


def test_a_fault_in_a_pipeline_is_reported_by_its_stage(warm, tmp_path):
    torchrun(warm, "check", "--report=report.json", PIPELINE, "--bad-step=2").finish(1)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["step"], report["origin"]["rank"], report["origin"]["op"]) == (2, 1, "div")
    assert PIPELINE.read_text().splitlines()[report["origin"]["line"] - 1].endswith("# origin")


@pytest.mark.parametrize("overrides", [[], ["+launcher=hydra"]])
def test_lightnings_own_ddp_ranks_are_checked_too(warm, tmp_path, overrides):
    # It must import Lightning itself.
    job = warm("torch", "tb-debugger", "check", "--report=report.json", LIGHTNING, *overrides)
    job.finish(3)
    assert_one_report(tmp_path, LIGHTNING, job.stderr)


def test_multi_worker_ranks_stop_and_go_together_and_all_skip_the_bad_update(board, workers, tmp_path):
    ranks = workers("run", "--address", board.address, MULTI_WORKER)
    drive_two_ranks(board, "fc")
    for rank in ranks:
        rank.finish()
    assert_weights_are_clean_and_equal(tmp_path)


def test_check_on_multi_worker_ranks_writes_one_report(workers, tmp_path):
    ranks = workers("check", "--report=report.json", MULTI_WORKER)
    for rank in ranks:
        rank.finish(3)
    assert_one_report(tmp_path, MULTI_WORKER, "".join(rank.stderr for rank in ranks))
    assert_weights_are_clean_and_equal(tmp_path)


def test_sharded_weights_neither_crash_nor_hang_and_the_tab_says_what_it_cannot_see(board, warm):
    job = torchrun(warm, "run", "--address", board.address, DDP, "--healthy-fsdp")
    board.program = both_paused(board, 0)[0]["id"]
    board.next_stop()
    board.go("to_tensor", tensors=["1"])
    assert any("sharded" in notice for notice in board.state()["program"]["notices"])
    board.go("next_step")
    assert board.value("0.weight").shape == (1, 2)
    board.command("until_nonfinite")
    job.finish()
    assert "debugger failed" not in job.stderr


@pytest.mark.parametrize(("first_row", "flags"), [(0, []), (-1, []), (0, ["--trace-ops"])])
def test_under_fsdp_the_rank_and_the_line_are_named_and_no_rank_updates(warm, tmp_path, first_row, flags):
    job = torchrun(warm, "check", *flags, "--report=report.json", FSDP, f"--first-row={first_row}")
    job.finish(1)
    assert_one_report(tmp_path, FSDP, job.stderr)
    assert [json.loads((tmp_path / f"state{rank}.json").read_text())[:2] for rank in (0, 1)] == [[3, True]] * 2


def test_under_fsdp_training_goes_on_after_a_replay_as_if_the_step_had_been_left_out(warm, tmp_path):
    program = FSDP, "--optimizer=SGD"
    unattended = "run", f"--address=127.0.0.1:{free_port()}", "--no-wait", "--break-on=nonfinite"
    job = torchrun(warm, *unattended, *program)
    job.finish()
    assert "born in sqrt (backward) at step 3 on rank 1" in job.stderr or not CAN_RESET_FSDP
    skipped = [(tmp_path / f"state{rank}.json").read_text() for rank in (0, 1)]
    healthy = torchrun(warm, "check", "--strict", *program, "--without-bad-step")
    healthy.finish()
    assert [(tmp_path / f"state{rank}.json").read_text() for rank in (0, 1)] == skipped


def test_a_model_with_a_collective_op_in_it_is_replayed_by_all_ranks_together(warm, tmp_path):
    """A loader's forked workers lose the debugger, which must not count as a rank that has disarmed."""
    job = torchrun(warm, "check", "--report=report.json", DDP, "--collective")
    job.finish(1)
    assert_one_report(tmp_path, DDP, job.stderr)
    assert_weights_are_clean_and_equal(tmp_path)


@pytest.mark.parametrize("action", ["exit", "skip"])
def test_each_rank_saves_its_part_and_the_folder_opens_at_the_guilty_one(warm, tmp_path, action):
    job = torchrun(warm, "check", f"--on-fault={action}", "--save=stops", "--report=report.json", DDP)
    job.finish(1)
    parts = sorted((tmp_path / "stops").iterdir(), key=lambda path: path.name[-1])
    assert [tbdbg.load(path).batch["input"][0, 0] for path in parts] == [1, 2]
    assert tbdbg.load(tmp_path / "stops").path == parts[1]
    assert json.loads((tmp_path / "report.json").read_text())["saved"] == str(parts[1])
    assert_weights_are_clean_and_equal(tmp_path)


def shards(tmp_path):
    return [json.loads((tmp_path / f"state{rank}.json").read_text())[2] for rank in (0, 1)]


@pytest.mark.parametrize("kind", ["--fsdp1=original", "--fsdp1=flat", "--failing-replay"])
def test_under_fsdp_a_skip_leaves_the_step_out_though_no_replay_can_run_to_its_end(warm, tmp_path, kind):
    job = torchrun(warm, "check", "--on-fault=skip", "--report=report.json", FSDP, kind)
    job.finish(1)
    report, skipped = json.loads((tmp_path / "report.json").read_text()), shards(tmp_path)
    assert report["step"] == 3 and job.stderr.count("checked 6 updates: trained on past") == 2
    assert "--trace-ops" in report["caveat"]
    assert "born on any rank" in report["cause"] if kind == "--failing-replay" else report["origin"]["rank"] == 1
    torchrun(warm, "python", FSDP, kind, "--without-bad-step").finish()
    assert skipped == shards(tmp_path)


@pytest.mark.parametrize("flags", [[], ["--trace-ops", "--on-fault=skip"]])
def test_under_fsdp1_the_line_is_named_if_the_job_ends_there_or_ops_are_traced(warm, tmp_path, flags):
    job = torchrun(warm, "check", *flags, "--report=report.json", FSDP, "--fsdp1=original")
    job.finish(1)
    assert_one_report(tmp_path, FSDP, job.stderr)


@pytest.mark.parametrize("spoils_gradients", [False, True])
def test_a_rank_that_is_not_debugged_is_a_gap_and_then_no_rank_skips(warm, tmp_path, spoils_gradients):
    program = DDP, "--meeting", f"tcp://127.0.0.1:{free_port()}", *["--finite-gradients"] * (not spoils_gradients)
    plain = warm("torch", *program, env={"SLURM_PROCID": "0"})
    debugged = warm("torch", "tb-debugger", "check", "--on-fault=skip", *program, env={"SLURM_PROCID": "1"})
    debugged.finish(3)
    plain.finish(int(spoils_gradients))
    assert "Only 1 of the job's 2 ranks" in debugged.stderr and "The update cannot be skipped" in debugged.stderr
    first, second = ((tmp_path / f"weights{rank}.json").read_text() for rank in (0, 1))
    assert first == second and ("NaN" in first or "Infinity" in first) == spoils_gradients
    assert ("It is too late" in debugged.stderr) == spoils_gradients


def test_ranks_that_have_made_unequal_numbers_of_updates_still_skip_together(warm, tmp_path):
    job = torchrun(warm, "check", "--on-fault=skip", DDP, "--probe")
    job.finish(1)
    assert "The update is skipped" in job.stderr and "not checked in full" not in job.stderr
    assert_weights_are_clean_and_equal(tmp_path)


def test_under_fsdp1_a_weight_that_lies_wholly_on_another_rank_is_no_finding(warm):
    job = torchrun(warm, "check", FSDP, "--fsdp1=original", "--without-bad-step", "--steps=70")
    job.finish()
    assert job.stderr.count("checked 69 updates") == 2 and "no-gradient" not in job.stderr
