"""A small GPT, written as people write one, that trains for `sys.argv[1]` steps and prints its first `q`s."""

import json
import sys
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

RECORD = []


@dataclass
class Config:
    block_size: int = 12
    vocab_size: int = 20
    n_layer: int = 2
    n_head: int = 4
    n_embd: int = 32


def attention(x, projection, n_head):
    B, T, C = x.size()
    q, k, v = projection(x).split(C, dim=2)
    k = k.view(B, T, n_head, C // n_head).transpose(1, 2)
    q = q.view(B, T, n_head, C // n_head).transpose(1, 2)
    v = v.view(B, T, n_head, C // n_head).transpose(1, 2)
    y = F.scaled_dot_product_attention(
        q, k, v,
        is_causal=True,
    )  # fmt: skip
    RECORD.append(q.detach())
    return y.transpose(1, 2).contiguous().view(B, T, C)


class CausalSelfAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)
        self.n_head = config.n_head

    def forward(self, x):
        y = attention(x, self.c_attn, self.n_head)
        return self.c_proj(y)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(config.n_embd), nn.LayerNorm(config.n_embd)
        self.attn = CausalSelfAttention(config)
        self.mlp = nn.Sequential(nn.Linear(config.n_embd, 64), nn.GELU(), nn.Linear(64, config.n_embd))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        x = x + self.mlp(self.ln_2(x))
        return x


class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.block_size, config.n_embd)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size)

    def forward(self, idx, targets):
        x = self.wte(idx) + self.wpe(torch.arange(idx.size(1)))
        for block in self.h:
            x = block(x)
        logits = self.lm_head(x)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


if __name__ == "__main__":
    torch.manual_seed(0)
    config = Config()
    model = GPT(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for it in range(int(sys.argv[1])):
        tokens = torch.randint(config.vocab_size, (3, config.block_size + 1))
        batch = {"idx": tokens[:, :-1], "targets": tokens[:, 1:]}
        loss = model(**batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if it < 3:
            print(json.dumps({"loss": loss.item(), "q": [each.tolist() for each in RECORD]}))
        RECORD.clear()
