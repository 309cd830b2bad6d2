"""Two ranks that Lightning starts by itself, of which rank 1 has a bad loss at step 3. Hydra may run it."""

import sys

import lightning
import torch


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(2, 1)

    def training_step(self, batch, step):
        return self.fc(batch).mean() / (step != 3 or self.global_rank != 1)  # origin

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def main(config=None):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.ones(12, 2)))


if "+launcher=hydra" in sys.argv:
    import hydra

    main = hydra.main(version_base=None)(main)
main()
