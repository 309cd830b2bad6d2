"""Two epochs with a bad update in each. With `is_twin`, the program leaves those updates out by itself."""

import random

import numpy as np
import torch
import transformers
from cases import run_case
from digits import BadGradientNet, Net, adam, cross_entropy, dataset, noted
from digits_trainers import Task, hugging_face_arguments, lightning_trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate


class Twin:
    """It notes the buffers ahead of each step. At a bad one it drops the gradients and puts the buffers back."""

    def __init__(self, is_active):
        self.is_active = is_active
        self.buffers = []

    def note_buffers(self, model):
        self.buffers = [(each, each.clone()) for each in model.buffers() if each.is_floating_point()]

    def drop_if_bad(self, model):
        if self.is_active and not all(each.grad.isfinite().all() for each in model.parameters()):
            model.zero_grad()
            for buffer, earlier in self.buffers:
                buffer.copy_(earlier)


def start():
    random.seed(0)
    np.random.seed(0)
    return dataset()


def finish(model, optimizer):
    slots = [each for state in optimizer.state.values() for each in state.values()]
    tensors = [*model.state_dict().values(), *slots, torch.rand(3)]
    assert all(each.isfinite().all() for each in tensors)
    noted["bits"] = [each.double().numpy().tobytes().hex() for each in tensors]
    noted["draws"] = random.random(), np.random.rand()


def loop(make_model, twin, scales=False):
    data = start()
    model = make_model()
    optimizer = adam(model)
    scaler = torch.amp.GradScaler("cpu", 4.0, enabled=scales)
    for _ in range(2):
        loader = DataLoader(data, 8, shuffle=True, collate_fn=lambda pairs: default_collate(pairs))
        for number, (x, y) in enumerate(loader):
            if number % 2 == 0:
                twin.note_buffers(model)
            scaler.scale(cross_entropy(model, x, y)).backward()
            if number % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                twin.drop_if_bad(model)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    finish(model, optimizer)


def bad_loss(is_twin):
    loop(Net, Twin(is_twin))


def bad_gradient(is_twin):
    loop(BadGradientNet, Twin(is_twin))


def under_a_scaler(is_twin):
    loop(Net, Twin(is_twin), scales=True)


def under_a_trainer(is_twin):
    class WithLoss(Net):
        def forward(self, x, labels):
            return {"loss": F.cross_entropy(super().forward(x), labels)}

    class Callback(transformers.TrainerCallback):
        def on_step_begin(self, *args, model, **kwargs):
            twin.note_buffers(model)

        def on_pre_optimizer_step(self, *args, model, **kwargs):
            twin.drop_if_bad(model)

    twin = Twin(is_twin)
    rows = [{"x": x, "labels": int(y)} for x, y in start()]
    arguments = hugging_face_arguments(
        per_device_train_batch_size=8, gradient_accumulation_steps=2, num_train_epochs=2, learning_rate=0.01
    )
    trainer = transformers.Trainer(WithLoss(), arguments, train_dataset=rows, callbacks=[Callback()])
    trainer.train()
    finish(trainer.model, trainer.optimizer)


def under_lightning(is_twin):
    class WithTwin(Task):
        def training_step(self, batch, index):
            if index % 2 == 0:
                twin.note_buffers(self)
            return super().training_step(batch, index)

        def on_before_optimizer_step(self, optimizer):
            twin.drop_if_bad(self)

    twin = Twin(is_twin)
    data = start()
    model = WithTwin()
    trainer = lightning_trainer(epochs=2)
    trainer.fit(model, DataLoader(data, 8, shuffle=True))
    finish(model, trainer.optimizers[0])


if __name__ == "__main__":
    run_case(globals())
