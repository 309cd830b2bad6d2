"""A tiny GPT-2 of Hugging Face's, in a loop and under their trainer."""

import torch
import transformers
from cases import run_case
from toy import train

config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=50, n_positions=8)
model = transformers.GPT2LMHeadModel(config)
tokens = torch.randint(50, (10, 2, 8))
labels = tokens.clone()


def compute(step):
    return model(input_ids=tokens[step], labels=labels[step]).loss  # origin


def healthy():
    train(model, compute)


def all_labels_ignored():
    labels[3] = -100
    train(model, compute)


def bad_norm():
    model.transformer.h[1].ln_2.eps = -1e9
    train(model, compute)


def bad_norm_under_a_trainer():
    data = [{"input_ids": each[0], "labels": label[0]} for each, label in zip(tokens, labels, strict=True)]
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=1, use_cpu=True, report_to="none", save_strategy="no", disable_tqdm=True
    )
    model.transformer.h[1].ln_2.eps = -1e9
    transformers.Trainer(model, arguments, train_dataset=data).train()  # origin


if __name__ == "__main__":
    run_case(globals())
