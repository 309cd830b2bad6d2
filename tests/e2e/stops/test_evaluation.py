"""Validation and test loops are places to stop, and are counted apart from the steps."""

import numpy as np
import pytest
from support.harness import eventually

TORCH = """
import json, torch
from torch import nn
import tb_debugger_plugin as tbdbg
model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
def train(optimizer, steps):
    for _ in range(steps):
        model(torch.ones(1, 2)).sum().backward()
        optimizer.step()
@torch.no_grad()
def evaluate(batches, rows=1):
    for batch in range(batches):
        model(torch.full((rows, 2), float(batch)))
"""
KERAS = """
import keras, numpy as np, tensorflow as tf
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, name="0")])
model.compile("sgd", "mse")
counting = tf.data.Dataset.range(10**9).map(lambda n: (tf.fill((1, 2), tf.cast(n, "float32")), tf.ones((1, 2))))
"""
ENDLESS = {
    "torch": ("torch", TORCH + "train(torch.optim.SGD(model.parameters()), 2); evaluate(10**9)"),
    "keras": ("tensorflow", KERAS + "model.fit(counting.take(2), validation_data=counting, verbose=0)"),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_pause_stops_in_a_validation_loop_and_the_status_and_live_name_the_batch(board, debug, name):
    debug(*ENDLESS[name], flags=["--no-wait"])
    assert board.wait_for_program(lambda program: (program["batch"] or 0) > 3)["step"] == 2
    frame = board.live_frame(["input"])["frame"]
    assert (frame["step"], frame["sections"][0]["summary"]["max"]) == (2, frame["batch"])
    stop = board.go("pause")
    assert (stop["reason"], stop["step"]) == ("pause", 2)
    assert board.go("to_tensor", tensors=["input"])["batch"] == stop["batch"] == board.value("input").max()
    assert board.go("step")["text"] == f"Start of evaluation batch {stop['batch'] + 1}"


def test_next_step_leaves_a_validation_without_applying_an_update(board, debug):
    debug("torch", TORCH, "optimizer = torch.optim.SGD(model.parameters()); evaluate(12); train(optimizer, 20)")
    assert board.next_stop()["batch"] == 0
    weight = board.value("0.weight")
    assert [board.go("step")["batch"] for _ in range(11)][-1] == 11
    assert board.go("next_step")["text"] == "Start of step 0"
    np.testing.assert_array_equal(board.value("0.weight"), weight)


def test_batches_ahead_of_the_optimizer_never_make_the_step_go_back(board, debug):
    debug("torch", TORCH, "evaluate(12); train(torch.optim.SGD(model.parameters()), 20)")
    board.next_stop()
    assert board.go("steps", steps=11)["step"] == 11
    stops = [board.go("next_step") for _ in range(2)]
    assert [(stop["step"], stop["program_step"]) for stop in stops] == [(12, 0), (13, 1)]


def test_under_check_batches_ahead_of_the_optimizer_are_not_counted(warm, script):
    source = "evaluate(12); optimizer = torch.optim.SGD(model.parameters()); train(optimizer, 3)"
    bad = "model(torch.ones(1, 2)).sum().sub(1e9).log().backward(); optimizer.step()"
    program = warm("torch", "tb-debugger", "check", script(TORCH, source, bad))
    program.finish(3)
    assert "at step 3\n" in program.stderr


def test_pause_stops_between_accumulated_batches(board, debug):
    source = (
        "optimizer = torch.optim.SGD(model.parameters())\nwhile True:\n    model(torch.ones(1, 2)).sum().backward()"
    )
    debug("torch", TORCH, source, flags=["--no-wait"])
    board.wait_for_program(lambda program: program["part"] > 3)
    stop = board.go("pause")
    assert stop["text"] == f"Paused at the start of pass {stop['part']} of step 0"


def test_health_keeps_nothing_of_the_validation_batches(board, debug):
    source = """
    import gc
    optimizer = torch.optim.SGD(model.parameters())
    train(optimizer, 1); evaluate(200, rows=77)
    print(sum(type(each) is torch.Tensor and each.shape[:1] == (77,) for each in gc.get_objects()))
    train(optimizer, 2)
    """
    program = debug("torch", TORCH, source)
    board.next_stop()
    board.get("tab/health")
    board.command("continue")
    eventually(lambda: board.get("tab/health") and program.has_ended())
    assert program.result() == 0
    assert board.get("tab/health")["steps"] == [0, 1, 2]


def test_in_a_sweep_breakpoints_carry_on_and_each_trial_has_its_own_program_step(board, debug):
    source = """
    for trial in range(3):
        model = nn.Sequential(nn.Linear(2, 2 + trial))
        train(torch.optim.SGD(model.parameters()), 2)
    """
    debug("torch", TORCH, source)
    board.next_stop()
    board.break_at("0")
    seen = [
        ((stop := board.go("continue"))["step"], stop["program_step"], len(board.value("0.bias"))) for _ in range(6)
    ]
    assert seen == [(0, None, 2), (1, None, 2), (2, 0, 3), (3, 1, 3), (4, 0, 4), (5, 1, 4)]


def test_a_tensor_watched_ahead_of_its_batch_belongs_to_that_batch(board, debug):
    source = """
    optimizer = torch.optim.SGD(model.parameters())
    for number, training in enumerate([True, False, False, True]):
        tbdbg.watch("number", torch.tensor(number))
        train(optimizer, 1) if training else evaluate(1)
    """
    debug("torch", TORCH, source)
    board.next_stop()
    board.break_at("0")
    for number, when in enumerate(["step 0", "step 1, evaluation batch 0", "step 1, evaluation batch 1", "step 1"]):
        board.go("continue")
        assert (board.value("number"), board.history("number")[-1]["when"]) == (number, when)


def test_a_lightning_trainer_that_validates_first_and_resumes_shows_its_own_step(board, debug):
    source = """
    import lightning
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = nn.Linear(2, 2), nn.Linear(2, 1)
        def training_step(self, batch, _):
            return self.head(self.encoder(batch)).sum()
        validation_step = training_step
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())
    task, data = Task(), torch.utils.data.DataLoader(torch.ones(4, 2))
    options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, accumulate_grad_batches=2)
    trainer = lightning.Trainer(max_epochs=1, num_sanity_val_steps=0, **options)
    trainer.validate(task, data)
    trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = 50
    trainer.fit(task, data, data)
    """
    debug("torch", TORCH, source)
    board.next_stop()
    board.break_at("head")
    stops = [board.go("continue") for _ in range(9)]
    moments = [(stop["step"], stop["batch"], stop["part"], stop["program_step"]) for stop in stops]
    training = [(step, None, part, 50 + step) for step in (0, 1) for part in (0, 1)]
    assert moments == [*((0, batch, 0, None) for batch in range(4)), *training, (2, 0, 0, 52)]
    assert not {"encoder@2", "head@2"} & board.tensors().keys()
