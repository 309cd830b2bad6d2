"""A Lightning trainer that validates first, and then trains as if resumed at step 50."""

import lightning
import torch
from torch import nn


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(2, 2)
        self.head = nn.Linear(2, 1)

    def training_step(self, batch, _):
        return self.head(self.encoder(batch)).sum()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


task = Task()
data = torch.utils.data.DataLoader(torch.ones(4, 2))
trainer = lightning.Trainer(
    max_epochs=1,
    num_sanity_val_steps=0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    accumulate_grad_batches=2,
)
trainer.validate(task, data)
trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = 50
trainer.fit(task, data, data)
