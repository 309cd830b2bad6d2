"""What the whole jobs share. `SEED` in the environment sets their seed, and `LENGTH` scales their number of steps."""

import os

import torch
from torch import nn

SEED = int(os.environ.get("SEED", 0))
LENGTH = float(os.environ.get("LENGTH", 1))

torch.manual_seed(SEED)


def steps(count):
    return range(int(count * LENGTH))


def mlp(inputs, outputs, width=32, activation=nn.GELU):
    return nn.Sequential(
        nn.Linear(inputs, width), activation(), nn.Linear(width, width), activation(), nn.Linear(width, outputs)
    )


def tiny_gpt2():
    import transformers

    config = transformers.GPT2Config(
        vocab_size=40, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def update(optimizer, loss, clip=None):
    optimizer.zero_grad()
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
    optimizer.step()


def sentences(count, length, words=40):
    # Nine words in ten are the successor of the word before, so there is something to learn and some noise.
    strides = torch.where(torch.rand(count, length) < 0.9, 1, torch.randint(words, (count, length)))
    strides[:, 0] = torch.randint(words, (count,))
    return strides.cumsum(1) % words
