"""The model of `gpt.py`, with an attention whose queries become NaN at step 2."""

import gpt
import torch
from torch.nn import functional as F


def attention(x, projection, n_head):
    B, T, C = x.size()
    q, k, v = (each.view(B, T, n_head, C // n_head).transpose(1, 2) for each in projection(x).split(C, dim=2))
    q = q * torch.tensor(1.0 - it).sqrt()
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return y.transpose(1, 2).contiguous().view(B, T, C)


gpt.attention = attention
torch.manual_seed(0)
config = gpt.Config()
model = gpt.GPT(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for it in range(3):
    tokens = torch.randint(config.vocab_size, (3, config.block_size + 1))
    loss = model(idx=tokens[:, :-1], targets=tokens[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
