"""A job with validation, accumulation and a resume, that keeps its own record. `ordinary_record.py` has the options."""

import json

import torch
from ordinary_record import EPOCHS, first, note, options, position, record, second, train_x, train_y, valid_x, valid_y
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(3, 5, bias=False)
        self.head = nn.Linear(5, 1, bias=False)

    def forward(self, x):
        x = self.hidden(x)
        return self.head(x)


def weights():
    return [each.detach().numpy().T.copy() for each in model.parameters()]


def resume(optimizer, step):
    saved = optimizer.state_dict()
    for number, weight in enumerate(optimizer.param_groups[0]["params"]):
        saved["state"][number] = {"step": torch.tensor(step), "exp_avg": weight.data * 0, "exp_avg_sq": weight.data * 0}
    optimizer.load_state_dict(saved)


def train_batch(x, y):
    note(x, y, weights(), training=True)  # before training
    loss = nn.functional.mse_loss(model(torch.tensor(x)), torch.tensor(y))  # input
    loss.backward()  # loss
    if position["part"] == 0:
        for optimizer in optimizers:
            optimizer.step()  # update
            optimizer.zero_grad()


def validate_batch(x, y):
    note(x, y, weights(), training=False)  # before evaluation
    with torch.set_grad_enabled(bool(options["sloppy"] and position["step"])):
        model(torch.tensor(x))  # input


def validate():
    model.eval()
    for x, y in zip(valid_x, valid_y, strict=True):
        validate_batch(x, y)
        del x  # after evaluation
    model.train()  # after validation


model = Model()
model.load_state_dict({"hidden.weight": torch.tensor(first.T), "head.weight": torch.tensor(second.T)})
groups = [model.hidden, model.head] if options["optimizers"] == 2 else [model]
optimizers = [torch.optim.Adam(each.parameters(), 0.05) for each in groups]
if options["resumed"]:
    for optimizer in optimizers:
        resume(optimizer, options["resumed"])
validate()
for _ in range(EPOCHS):
    for x, y in zip(train_x, train_y, strict=True):
        train_batch(x, y)
        del x  # after training
    validate()
print(json.dumps(record))
