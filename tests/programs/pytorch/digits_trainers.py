"""The guilty example, number 53, under Hugging Face's trainer and under Lightning's."""

import lightning
import torch
import transformers
from cases import run_case
from digits import Net, adam, cross_entropy, digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 4, padding_idx=1)
        self.fc = nn.Linear(4, 10)

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        return {"loss": F.cross_entropy(self.fc((x / x.norm(dim=-1, keepdim=True)).mean(1)), labels)}


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, index):
        return cross_entropy(self.net, *batch)

    def configure_optimizers(self):
        return adam(self)


def hugging_face_arguments(**options):
    return transformers.TrainingArguments(
        "out", report_to=[], save_strategy="no", use_cpu=True, disable_tqdm=True, **options
    )


def lightning_trainer(epochs):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(
        max_epochs=epochs, accumulate_grad_batches=2, gradient_clip_val=1.0, enable_model_summary=False, **quiet
    )


def fit_words(collate, longest):
    _, labels = digits()
    tokens = [torch.randint(2, 50, (int(length),)).tolist() for length in torch.randint(4, 9, (96,))]
    tokens[53][2] = 1
    examples = [{"input_ids": ids[:longest], "labels": int(label)} for ids, label in zip(tokens, labels, strict=True)]
    arguments = hugging_face_arguments(per_device_train_batch_size=4, gradient_accumulation_steps=3, num_train_epochs=1)
    transformers.Trainer(Words(), arguments, collate, examples).train()


def trainers_own_collator():
    fit_words(None, longest=4)


def trainer_that_pads():
    def pad(rows):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in rows], batch_first=True)
        return {"input_ids": ids, "labels": torch.tensor([each["labels"] for each in rows])}

    fit_words(pad, longest=8)


def under_lightning():
    class Validating(Task):
        def validation_step(self, batch, index):
            self.net(batch[0])

    images, labels = digits()
    training = DataLoader(TensorDataset(images, labels), 8, shuffle=True)
    lightning_trainer(epochs=1).fit(Validating(), training, DataLoader(TensorDataset(images[:16]), 8))


if __name__ == "__main__":
    run_case(globals())
