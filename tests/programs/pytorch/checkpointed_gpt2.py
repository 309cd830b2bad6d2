"""A GPT-2 under Lightning, with checkpoints, mixed precision and accumulation. It prints its weights."""

import json

import lightning
import torch
from transformers import GPT2Config, GPT2LMHeadModel


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.gpt = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=2, n_embd=8, vocab_size=20, n_positions=4))
        self.gpt.gradient_checkpointing_enable()

    def training_step(self, tokens, _):
        return self.gpt(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.manual_seed(0)
task = Task()
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(max_epochs=1, precision="bf16-mixed", accumulate_grad_batches=2, **quiet)
trainer.fit(task, torch.utils.data.DataLoader(torch.randint(20, (24, 4)), 2))
print(json.dumps([each.tolist() for each in task.parameters()]))
