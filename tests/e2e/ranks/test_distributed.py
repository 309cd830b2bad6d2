"""Two real processes on each framework's own engine."""

import json
from importlib.metadata import version

import pytest
from support.harness import BIN, free_port

import tb_debugger_plugin as tbdbg

DDP = """
import json, torch
from torch import nn
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
{wrap}
optimizer = torch.optim.SGD(model.parameters(), 0.01)
try:
    for step in range(6):
        x = torch.full((2, 2), rank + 1.0)
        loss = model(x).mean() / (step != 3 or rank != {bad_rank})  # origin
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
finally:
    with open(f"weights{{rank}}.json", "w") as file:
        json.dump([getattr(each, "_local_tensor", each).tolist() for each in model.parameters()], file)
torch.distributed.destroy_process_group()
"""
PLAIN_DDP = DDP.format(wrap="model = nn.parallel.DistributedDataParallel(model)", bad_rank=1)
LIGHTNING = """
import lightning, torch
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(2, 1)
    def training_step(self, batch, step):
        return self.fc(batch).mean() / (step != 3 or self.global_rank != 1)  # origin
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, max_epochs=1)
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options).fit(
    Task(), torch.utils.data.DataLoader(torch.ones(12, 2)))
"""
PIPELINE = """
import torch
from torch import nn
from torch.distributed import pipelining
torch.distributed.init_process_group("gloo")
torch.use_deterministic_algorithms(True)  # Memory that nothing has written to then holds NaNs.
rank = torch.distributed.get_rank()
torch.manual_seed(0)
class Part(nn.Linear):
    def forward(self, x):
        return super().forward(x) / (step != {bad_step} or rank != 1)  # origin
parts = [Part(4, 4) for _ in range({parts})]
stages = [pipelining.PipelineStage(part, rank + 2 * place, 2 * {parts}, torch.device("cpu"))
          for place, part in enumerate(parts)]
schedule = pipelining.{schedule}(stages if stages[1:] else stages[0], 2, nn.functional.mse_loss)
optimizer, losses = torch.optim.SGD(nn.ModuleList(parts).parameters(), 0.1), []
for step in range(4):
    optimizer.zero_grad()
    schedule.step(target=torch.ones(4, 4), losses=losses) if rank else schedule.step(torch.randn(4, 4))
    optimizer.step()
torch.distributed.destroy_process_group()
"""
MULTI_WORKER = """
import json, keras, tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id
with strategy.scope():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="fc")])
    optimizer = keras.optimizers.SGD(0.01)
    optimizer.build(model.trainable_weights)
def replica_step(divisor):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(tf.ones((2, 2)))) / divisor  # origin
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
train = tf.function(lambda divisor: strategy.run(replica_step, (divisor,)))
try:
    for step in range(6):
        train(tf.constant(float(step != 3 or rank != 1)))
finally:
    with open(f"weights{rank}.json", "w") as file:
        json.dump([each.value.values[0].numpy().tolist() for each in model.weights], file)
"""


@pytest.fixture
def torchrun(warm):
    def start(*command):
        place = "--nnodes=1", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
        main = "from torch.distributed.run import main; main()"
        return warm("torch", "python", "-c", main, *place, "--no-python", BIN / "tb-debugger", *command)

    return start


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


def test_ddp_ranks_stop_and_go_together_and_all_skip_the_bad_update(board, torchrun, script, tmp_path):
    job = torchrun("run", "--address", board.address, script(PLAIN_DDP))
    drive_two_ranks(board, "0")
    job.finish()
    assert_weights_are_clean_and_equal(tmp_path)


def test_check_under_torchrun_writes_one_report_and_ends_the_job(torchrun, script, tmp_path):
    path = script(PLAIN_DDP)
    job = torchrun("check", "--report=report.json", path)
    job.finish(1)
    assert_one_report(tmp_path, path, job.stderr)
    assert_weights_are_clean_and_equal(tmp_path)


def test_a_loss_that_is_bad_on_one_rank_alone_stops_the_update_on_all(torchrun, script, tmp_path):
    path = script(PLAIN_DDP.replace("model(x).mean() /", "model(x).mean() + torch.ones(()) /"))
    job = torchrun("check", "--report=report.json", path)
    job.finish(1)
    assert_one_report(tmp_path, path, job.stderr)
    assert_weights_are_clean_and_equal(tmp_path)


@pytest.mark.parametrize("meeting", ["tcp://127.0.0.1:{port}", "file://{folder}/meeting"])
def test_ranks_with_no_master_addr_and_no_common_parent_are_one_job_as_under_srun(
    board, warm, script, tmp_path, meeting
):
    place = f"{meeting.format(port=free_port(), folder=tmp_path)!r}, rank=int(os.environ['SLURM_PROCID']), world_size=2"
    path = script("import os", PLAIN_DDP.replace('"gloo"', f'"gloo", {place}'))
    command = "tb-debugger", "run", "--address", board.address, path
    ranks = [warm("torch", *command, env={"SLURM_PROCID": rank}) for rank in "01"]
    drive_two_ranks(board, "0")
    for rank in ranks:
        rank.finish()
    assert_weights_are_clean_and_equal(tmp_path)


@pytest.mark.parametrize(("schedule", "parts"), [("ScheduleGPipe", 1), ("ScheduleInterleavedZeroBubble", 2)])
def test_a_healthy_pipeline_is_not_stopped_by_what_it_computes_to_learn_its_shapes(torchrun, script, schedule, parts):
    if parts > 1 and version("torch").startswith("2.7."):
        pytest.skip("PyTorch 2.7 deadlocks in this schedule over Gloo, without the debugger too")
    job = torchrun("check", "--strict", script(PIPELINE.format(schedule=schedule, parts=parts, bad_step=None)))
    job.finish()
    assert job.stderr.count("checked 4 updates: no NaN or Inf reached") == 2


def test_a_fault_in_a_pipeline_is_reported_by_its_stage(torchrun, script, tmp_path):
    path = script(PIPELINE.format(schedule="ScheduleGPipe", parts=1, bad_step=2))
    torchrun("check", "--report=report.json", path).finish(1)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["step"], report["origin"]["rank"], report["origin"]["op"]) == (2, 1, "div")
    assert path.read_text().splitlines()[report["origin"]["line"] - 1].endswith("# origin")


def test_lightnings_own_ddp_ranks_are_checked_too(spawn, script, tmp_path):
    path = script(LIGHTNING)
    job = spawn(BIN / "tb-debugger", "check", "--report=report.json", path)
    job.finish(3)
    assert_one_report(tmp_path, path, job.stderr)


def test_multi_worker_ranks_stop_and_go_together_and_all_skip_the_bad_update(board, workers, script, tmp_path):
    ranks = workers("run", "--address", board.address, script(MULTI_WORKER))
    drive_two_ranks(board, "fc")
    for rank in ranks:
        rank.finish()
    assert_weights_are_clean_and_equal(tmp_path)


def test_check_on_multi_worker_ranks_writes_one_report(workers, script, tmp_path):
    path = script(MULTI_WORKER)
    ranks = workers("check", "--report=report.json", path)
    for rank in ranks:
        rank.finish(3)
    assert_one_report(tmp_path, path, "".join(rank.stderr for rank in ranks))
    assert_weights_are_clean_and_equal(tmp_path)


def test_sharded_weights_neither_crash_nor_hang_and_the_tab_says_what_it_cannot_see(board, torchrun, script):
    wrap = "from torch.distributed.fsdp import fully_shard\nfully_shard(model[0]), fully_shard(model)"
    job = torchrun("run", "--address", board.address, script(DDP.format(wrap=wrap, bad_rank=None)))
    board.program = both_paused(board, 0)[0]["id"]
    board.next_stop()
    board.go("to_tensor", tensors=["1"])
    assert any("sharded" in notice for notice in board.state()["program"]["notices"])
    board.go("next_step")
    assert board.value("0.weight").shape == (1, 2)
    board.command("until_nonfinite")
    job.finish()
    assert "debugger failed" not in job.stderr


FSDP = """
import json, torch
from torch import nn
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
torch.use_deterministic_algorithms(True)  # Memory that nothing has written to then holds NaNs.
rank = torch.distributed.get_rank()
torch.manual_seed(0)
class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()  # origin
model = nn.Sequential(nn.Embedding(8, 2), Root(), nn.Linear(2, 2))
with torch.no_grad():
    model[0].weight.fill_(1)[0] = {first_row}
fully_shard(model[0]), fully_shard(model)
optimizer = torch.optim.{optimizer}(model.parameters(), 0.01)
shards = lambda: [each.to_local().tolist() for each in model.parameters()]
try:
    for step in range(6):
        before = shards()
        # The bad row is in rank 0's shard, so the gradients that rank 1 keeps can all be finite.
        loss = model(torch.tensor([7, 0 if (step, rank) == (3, 1) else 6])).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
finally:
    with open(f"state{{rank}}.json", "w") as file:
        json.dump([step, shards() == before, shards()], file)
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize(("first_row", "flags"), [(0, []), (-1, []), (0, ["--trace-ops"])])
def test_under_fsdp_the_rank_and_the_line_are_named_and_no_rank_updates(torchrun, script, tmp_path, first_row, flags):
    path = script(FSDP.format(first_row=first_row, optimizer="Adam"))
    job = torchrun("check", *flags, "--report=report.json", path)
    job.finish(1)
    assert_one_report(tmp_path, path, job.stderr)
    assert [json.loads((tmp_path / f"state{rank}.json").read_text())[:2] for rank in (0, 1)] == [[3, True]] * 2


def test_under_fsdp_training_goes_on_after_a_replay_as_if_the_step_had_been_left_out(torchrun, spawn, script, tmp_path):
    source = FSDP.format(first_row=0, optimizer="SGD")
    unattended = "run", f"--address=127.0.0.1:{free_port()}", "--no-wait", "--break-on=nonfinite"
    job = torchrun(*unattended, script(source))
    job.finish()
    assert "born in sqrt (backward) at step 3 on rank 1" in job.stderr
    skipped = [(tmp_path / f"state{rank}.json").read_text() for rank in (0, 1)]
    healthy = torchrun("check", "--strict", script(source.replace("in range(6)", "in (0, 1, 2, 4, 5)")))
    healthy.finish()
    assert [(tmp_path / f"state{rank}.json").read_text() for rank in (0, 1)] == skipped


def test_a_model_with_a_collective_op_in_it_is_replayed_by_all_ranks_together(torchrun, script, tmp_path):
    """A loader's forked workers lose the debugger, which must not count as a rank that has disarmed."""
    wrap = """
model(torch.ones(2))
list(torch.utils.data.DataLoader([1], num_workers=1))
class Synced(nn.Linear):
    def forward(self, x):
        mean = x.detach().mean()
        torch.distributed.all_reduce(mean)
        return super().forward(x - mean)
model = nn.parallel.DistributedDataParallel(nn.Sequential(Synced(2, 2), nn.Linear(2, 1)))"""
    path = script(DDP.format(wrap=wrap, bad_rank=1))
    job = torchrun("check", "--report=report.json", path)
    job.finish(1)
    assert_one_report(tmp_path, path, job.stderr)
    assert_weights_are_clean_and_equal(tmp_path)


@pytest.mark.parametrize("action", ["exit", "skip"])
def test_each_rank_saves_its_part_and_the_folder_opens_at_the_guilty_one(torchrun, script, tmp_path, action):
    job = torchrun("check", f"--on-fault={action}", "--save=stops", "--report=report.json", script(PLAIN_DDP))
    job.finish(1)
    parts = sorted((tmp_path / "stops").iterdir(), key=lambda path: path.name[-1])
    assert [tbdbg.load(path).batch["input"][0, 0] for path in parts] == [1, 2]
    assert tbdbg.load(tmp_path / "stops").path == parts[1]
    assert json.loads((tmp_path / "report.json").read_text())["saved"] == str(parts[1])
    assert_weights_are_clean_and_equal(tmp_path)
