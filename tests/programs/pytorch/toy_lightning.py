"""The toy regression under Lightning's trainer."""

import lightning
import torch
from cases import run_case
from torch.nn import functional as F
from toy import adam, failing_model, mlp, x, y


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.net = model

    def training_step(self, batch, index):
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        print(loss.item().hex())
        return loss

    def validation_step(self, batch, index):
        self.net(batch[0][:3].clamp(-1, 1))

    def configure_optimizers(self):
        return adam(self.net)


def fit(task):
    data = torch.utils.data.DataLoader(list(zip(x, y, strict=True)), batch_size=None)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, gradient_clip_val=1.0, enable_model_summary=False, **quiet).fit(task, data, data)


def healthy():
    fit(Task(mlp()))


def forward_fault():
    fit(Task(failing_model()))


def bad_loss_that_is_only_logged():
    class Logging(Task):
        def validation_step(self, batch, index):
            loss = (self.net(batch[0]) / (index - 3)).mean()  # origin
            self.log("loss", loss, batch_size=8)

    fit(Logging(mlp()))


if __name__ == "__main__":
    run_case(globals())
