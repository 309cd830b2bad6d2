"""Jobs whose spike is hard to place or to explain: `spike_puzzles.py JOB`."""

import sys

import torch
from spike_data import data
from torch import nn


def a_layer_that_grows_unseen():
    model = nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for step in range(500):
        x = torch.randn(64, 6)
        loss = nn.functional.mse_loss(model(x), x[:, :1] + torch.randn(64, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        model[1].weight.data *= 1.03 if step >= 100 else 1  # The norm behind it hides this from the loss.
        model[3].weight.data *= 1.05 if step >= 300 else 1


def a_trainer_that_clips():
    import transformers

    class Net(nn.Linear):
        def forward(self, inputs, labels):
            return {"loss": nn.functional.mse_loss(super().forward(inputs), labels)}

    class Log(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            print("norm", logs["grad_norm"])

    x, y = data("none")
    y[5] = 9999
    rows = [{"inputs": torch.tensor(one), "labels": torch.tensor(other)} for one, other in zip(x, y, strict=True)]
    arguments = transformers.TrainingArguments(
        "out", max_grad_norm=0.1, logging_steps=1, use_cpu=True, report_to="none", disable_tqdm=True
    )
    transformers.Trainer(Net(6, 1), arguments, train_dataset=rows, callbacks=[Log()]).train()


def two_heads_in_turn():
    model = nn.ModuleDict({"trunk": nn.Linear(6, 16), "small": nn.Linear(16, 1), "large": nn.Linear(16, 1)})
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for step in range(700):
        x = torch.randn(32, 6)
        head, scale = ("large", 30) if step // 150 % 2 else ("small", 1)
        loss = nn.functional.mse_loss(model[head](model["trunk"](x)), x[:, :1] * (1e4 if step == 650 else scale))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
